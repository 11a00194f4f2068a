// RUN: opt-tool --pass=lower-for-tensorrt --no-locations %s | filecheck %s

// CHECK-LABEL: @one_group_is_a_layer
// CHECK:       onnx.LayerNormalization %x, {{.*}} {axis = 1}
onnx.graph @one_group_is_a_layer(%x: f32[B, 4, 6], %scale: f32[4], %bias: f32[4]) {
  %y = onnx.GroupNormalization %x, %scale, %bias {num_groups = 1} : f32[B, 4, 6]
  onnx.return %y
}

// CHECK-LABEL: @log_softmax_starts_from_the_peak
// CHECK:       %[[PEAK:.*]] = onnx.ReduceMax %x
// CHECK:       onnx.Sub %x, %[[PEAK]]
// CHECK-NOT:   Softmax
onnx.graph @log_softmax_starts_from_the_peak(%x: f32[B, 4]) {
  %y = onnx.LogSoftmax %x : f32[B, 4]
  onnx.return %y
}

// CHECK-LABEL: @no_window_starts_in_the_padding
// CHECK-NEXT:  onnx.MaxPool %x {kernel_shape = [2], pads = [0, 1], strides = [3]}
onnx.graph @no_window_starts_in_the_padding(%x: f32[B, 4, 6]) {
  %y = onnx.MaxPool %x {ceil_mode = 1, kernel_shape = [2], strides = [3]} : f32[B, 4, 2]
  onnx.return %y
}

// CHECK-LABEL: @whole_lengths_stay_a_resize
// CHECK:       onnx.Resize %x
// CHECK-LABEL: @rounded_lengths_are_gathered
// CHECK-NOT:   onnx.Resize
// CHECK:       onnx.Gather %x
onnx.graph @whole_lengths_stay_a_resize(%x: f32[B, 4, 6]) {
  %scales = onnx.Constant [1.0, 1.0, 1.5] : f32[3]
  %y = onnx.Resize %x, none, %scales : f32[B, 4, 9]
  onnx.return %y
}
onnx.graph @rounded_lengths_are_gathered(%x: f32[B, 4, 5]) {
  %scales = onnx.Constant [1.0, 1.0, 1.5] : f32[3]
  %y = onnx.Resize %x, none, %scales : f32[B, 4, 7]
  onnx.return %y
}

// CHECK-LABEL: @a_vector_becomes_a_row
// CHECK:       onnx.Softmax {{.*}} : f32[1, 4]
onnx.graph @a_vector_becomes_a_row(%x: f32[4]) {
  %y = onnx.Softmax %x : f32[4]
  onnx.return %y
}

// CHECK-LABEL: @fp8_is_cast_by_quantizing
// CHECK:       onnx.QuantizeLinear %x
// CHECK:       onnx.DequantizeLinear
onnx.graph @fp8_is_cast_by_quantizing(%x: f32[B, 4]) {
  %q = onnx.Cast %x {to = f8e4m3fn} : f8e4m3fn[B, 4]
  %y = onnx.Cast %q {to = f32} : f32[B, 4]
  onnx.return %y
}
