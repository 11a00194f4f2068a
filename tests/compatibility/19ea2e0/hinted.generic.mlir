"builtin.module"() ({
  "onnx.graph"() ({
  ^bb0(%q: !onnx.tensor<f32[1, 2, 4, 4]>, %k: !onnx.tensor<f32[1, 2, 4, 4]>, %v: !onnx.tensor<f32[1, 2, 4, 4]>):
    %0 = "collective.slice"(%q) {over = #onnx.value<"cp">, axis = #onnx.value<2>} : (!onnx.tensor<f32[1, 2, 4, 4]>) -> !onnx.tensor<f32[1, 2, 2, 4]>
    %y = "onnx.Attention"(%0, %k, %v) {scale = #onnx.value<1.0>} : (!onnx.tensor<f32[1, 2, 2, 4]>, !onnx.tensor<f32[1, 2, 4, 4]>, !onnx.tensor<f32[1, 2, 4, 4]>) -> !onnx.tensor<f32[1, 2, 2, 4]>
    %1 = "collective.all_gather"(%y) {over = #onnx.value<"cp">, axis = #onnx.value<2>} : (!onnx.tensor<f32[1, 2, 2, 4]>) -> !onnx.tensor<f32[1, 2, 4, 4]>
    "onnx.return"(%1) {names = #onnx.value<["y"]>, types = #onnx.value<[f32[1, 2, 4, 4]]>} : (!onnx.tensor<f32[1, 2, 4, 4]>) -> ()
  }) {sym_name = #onnx.value<"attention">, mesh = #onnx.value<{cp = 2}>, devices = #onnx.value<[3, 1]>, divided = #onnx.value<["cp"]>} : () -> ()
}) : () -> ()
