// RUN: opt-tool --pass=lower-multi-device %s | filecheck %s

// CHECK-LABEL: @keys_and_values_are_gathered
// CHECK-NEXT:  %[[K:.*]] = collective.all_gather %k {axis = 2, over = "cp"} : f32[1, 2, 8, 16]
// CHECK-NEXT:  %[[V:.*]] = collective.all_gather %v
// CHECK-NEXT:  %y = onnx.Attention %q, %[[K]], %[[V]] : f32[1, 2, 4, 16]
onnx.graph @keys_and_values_are_gathered(
    %q: f32[1, 2, 4, 16], %k: f32[1, 2, 4, 16], %v: f32[1, 2, 4, 16]) attributes {mesh = {cp = 2}} {
  %y = onnx.custom "trt::Attention" %q, %k, %v {nb_rank = 2} : f32[1, 2, 4, 16]
  onnx.return %y
}
