// RUN: opt-tool --target tensorrt --lower --no-locations %s | filecheck %s

// CHECK-LABEL: @unsigned_values_travel_as_i32
// CHECK-NEXT:  onnx.Cast %x {to = i32}
// CHECK-NEXT:  "trt::DistCollective" {{.*}} : i32[8]
// CHECK-NEXT:  onnx.Cast {{.*}} {to = u8}
onnx.graph @unsigned_values_travel_as_i32(%x: u8[4]) attributes {mesh = {tp = 2}} {
  %y = collective.all_gather %x {over = "tp", axis = 0} : u8[8]
  onnx.return %y
}

// CHECK-LABEL: @operands_get_one_float_type
// CHECK:       onnx.Pow {{.*}} : f32[4]
// CHECK-NEXT:  onnx.Cast {{.*}} {to = f16}
onnx.graph @operands_get_one_float_type(%x: f16[4], %e: f32[]) {
  %y = onnx.Pow %x, %e : f16[4]
  onnx.return %y
}

// CHECK-LABEL: @only_an_input_is_updated_in_place
// CHECK:       onnx.TensorScatter %cache
// CHECK:       onnx.ScatterElements %first
onnx.graph @only_an_input_is_updated_in_place(%cache: f32[B, 2, 64, 8], %new: f32[B, 2, S, 8], %at: i64[B]) {
  %first = onnx.TensorScatter %cache, %new, %at : f32[B, 2, 64, 8]
  %second = onnx.TensorScatter %first, %new : f32[B, 2, 64, 8]
  onnx.return %first, %second
}
