"builtin.module"() ({
  "onnx.graph"() ({
  ^bb0(%q: !onnx.tensor<f32[1, 2, 4, 4]>, %k: !onnx.tensor<f32[1, 2, 4, 4]>, %v: !onnx.tensor<f32[1, 2, 4, 4]>):
    %0 = "collective.slice"(%v) {over = #onnx.value<"cp">, axis = #onnx.value<1>} : (!onnx.tensor<f32[1, 2, 4, 4]>) -> !onnx.tensor<f32[1, 1, 4, 4]>
    %1 = "collective.slice"(%k) {over = #onnx.value<"cp">, axis = #onnx.value<1>} : (!onnx.tensor<f32[1, 2, 4, 4]>) -> !onnx.tensor<f32[1, 1, 4, 4]>
    %2 = "collective.slice"(%q) {over = #onnx.value<"cp">, axis = #onnx.value<1>} : (!onnx.tensor<f32[1, 2, 4, 4]>) -> !onnx.tensor<f32[1, 1, 4, 4]>
    %y = "onnx.Attention"(%2, %1, %0) {scale = #onnx.value<1.0>} : (!onnx.tensor<f32[1, 1, 4, 4]>, !onnx.tensor<f32[1, 1, 4, 4]>, !onnx.tensor<f32[1, 1, 4, 4]>) -> !onnx.tensor<f32[1, 1, 4, 4]>
    %3 = "collective.all_to_all"(%y) {over = #onnx.value<"cp">, split_axis = #onnx.value<2>, concat_axis = #onnx.value<1>} : (!onnx.tensor<f32[1, 1, 4, 4]>) -> !onnx.tensor<f32[1, 2, 2, 4]>
    %4 = "collective.all_gather"(%3) {over = #onnx.value<"cp">, axis = #onnx.value<2>} : (!onnx.tensor<f32[1, 2, 2, 4]>) -> !onnx.tensor<f32[1, 2, 4, 4]>
    "onnx.return"(%4) {names = #onnx.value<["y"]>, types = #onnx.value<[f32[1, 2, 4, 4]]>} : (!onnx.tensor<f32[1, 2, 4, 4]>) -> ()
  }) {sym_name = #onnx.value<"attention">, mesh = #onnx.value<{cp = 2}>, divided = #onnx.value<["cp"]>} : () -> ()
}) : () -> ()
