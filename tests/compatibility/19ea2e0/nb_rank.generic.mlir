"builtin.module"() ({
  "onnx.graph"() ({
  ^bb0(%q: !onnx.tensor<f32[1, 2, 4, 4]>, %k: !onnx.tensor<f32[1, 2, 4, 4]>, %v: !onnx.tensor<f32[1, 2, 4, 4]>):
    %0 = "collective.slice"(%v) {over = #onnx.value<"cp">, axis = #onnx.value<2>} : (!onnx.tensor<f32[1, 2, 4, 4]>) -> !onnx.tensor<f32[1, 2, 2, 4]>
    %1 = "collective.slice"(%k) {over = #onnx.value<"cp">, axis = #onnx.value<2>} : (!onnx.tensor<f32[1, 2, 4, 4]>) -> !onnx.tensor<f32[1, 2, 2, 4]>
    %2 = "collective.slice"(%q) {over = #onnx.value<"cp">, axis = #onnx.value<2>} : (!onnx.tensor<f32[1, 2, 4, 4]>) -> !onnx.tensor<f32[1, 2, 2, 4]>
    %y = "onnx.custom"(%2, %1, %0) <{kind = #onnx.value<"trt::Attention">}> {scale = #onnx.value<1.0>, nb_rank = #onnx.value<2>} : (!onnx.tensor<f32[1, 2, 2, 4]>, !onnx.tensor<f32[1, 2, 2, 4]>, !onnx.tensor<f32[1, 2, 2, 4]>) -> !onnx.tensor<f32[1, 2, 2, 4]>
    %3 = "collective.all_gather"(%y) {over = #onnx.value<"cp">, axis = #onnx.value<2>} : (!onnx.tensor<f32[1, 2, 2, 4]>) -> !onnx.tensor<f32[1, 2, 4, 4]>
    "onnx.return"(%3) {names = #onnx.value<["y"]>, types = #onnx.value<[f32[1, 2, 4, 4]]>} : (!onnx.tensor<f32[1, 2, 4, 4]>) -> ()
  }) {sym_name = #onnx.value<"attention">, mesh = #onnx.value<{cp = 2}>, divided = #onnx.value<["cp"]>} : () -> ()
}) : () -> ()
