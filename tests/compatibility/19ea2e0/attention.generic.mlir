"builtin.module"() ({
  "onnx.graph"() ({
  ^bb0(%q: !onnx.tensor<f32[1, 2, 4, 4]>, %k: !onnx.tensor<f32[1, 2, 4, 4]>, %v: !onnx.tensor<f32[1, 2, 4, 4]>):
    %kt = "onnx.Transpose"(%k) {perm = #onnx.value<[0, 1, 3, 2]>} : (!onnx.tensor<f32[1, 2, 4, 4]>) -> !onnx.tensor<f32[1, 2, 4, 4]>
    %scores = "onnx.MatMul"(%q, %kt) : (!onnx.tensor<f32[1, 2, 4, 4]>, !onnx.tensor<f32[1, 2, 4, 4]>) -> !onnx.tensor<f32[1, 2, 4, 4]>
    %p = "onnx.Softmax"(%scores) {axis = #onnx.value<-1>} : (!onnx.tensor<f32[1, 2, 4, 4]>) -> !onnx.tensor<f32[1, 2, 4, 4]>
    %y = "onnx.MatMul"(%p, %v) : (!onnx.tensor<f32[1, 2, 4, 4]>, !onnx.tensor<f32[1, 2, 4, 4]>) -> !onnx.tensor<f32[1, 2, 4, 4]>
    "onnx.return"(%y) {names = #onnx.value<["y"]>, types = #onnx.value<[f32[1, 2, 4, 4]]>} : (!onnx.tensor<f32[1, 2, 4, 4]>) -> ()
  }) {sym_name = #onnx.value<"attention">} : () -> ()
}) : () -> ()
