"builtin.module"() ({
  "onnx.graph"() ({
  ^bb0(%x: !onnx.tensor<f32[B, 5]>):
    %w = "onnx.Constant"() {value = #onnx.value<random(f32, [5, 3], 1)>} : () -> !onnx.tensor<f32[5, 3]>
    %part = "memory.shard"(%w) : (!onnx.tensor<f32[5, 3]>) -> !onnx.tensor<f32[8]>
    %whole = "memory.gather"(%part) : (!onnx.tensor<f32[8]>) -> !onnx.tensor<f32[5, 3]>
    %h = "onnx.MatMul"(%x, %whole) : (!onnx.tensor<f32[B, 5]>, !onnx.tensor<f32[5, 3]>) -> !onnx.tensor<f32[B, 3]>
    %kept = "memory.place"(%h) {location = #onnx.value<"off-chip">, priority = #onnx.value<1>, recompute = #onnx.value<0>} : (!onnx.tensor<f32[B, 3]>) -> !onnx.tensor<f32[B, 3]>
    %y = "onnx.Relu"(%kept) : (!onnx.tensor<f32[B, 3]>) -> !onnx.tensor<f32[B, 3]>
    "onnx.return"(%y) {names = #onnx.value<["y"]>, types = #onnx.value<[f32[B, 3]]>} : (!onnx.tensor<f32[B, 3]>) -> ()
  }) {sym_name = #onnx.value<"placed">, mesh = #onnx.value<{dp = 2}>} : () -> ()
}) : () -> ()
