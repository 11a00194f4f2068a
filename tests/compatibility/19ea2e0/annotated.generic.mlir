"builtin.module"() ({
  "onnx.graph"() ({
  ^bb0(%x: !onnx.tensor<f32[B, 8]>):
    %w = "onnx.Constant"() {value = #onnx.value<random(f32, [8, 16], 1)>} : () -> !onnx.tensor<f32[8, 16]>
    %rows = "collective.shard"(%w) {over = #onnx.value<"tp">, axis = #onnx.value<0>} : (!onnx.tensor<f32[8, 16]>) -> !onnx.tensor<f32[8, 16]>
    %h = "onnx.MatMul"(%x, %rows) : (!onnx.tensor<f32[B, 8]>, !onnx.tensor<f32[8, 16]>) -> !onnx.tensor<f32[B, 16]>
    %y = "collective.shard"(%h) {over = #onnx.value<"tp">} : (!onnx.tensor<f32[B, 16]>) -> !onnx.tensor<f32[B, 16]>
    %columns = "collective.shard"(%w) {over = #onnx.value<"tp">, sharding = #onnx.value<shard<tp, 1 = [0:1 | 1:2] of 2 x 8>>} : (!onnx.tensor<f32[8, 16]>) -> !onnx.tensor<f32[8, 16]>
    %z = "onnx.MatMul"(%x, %columns) : (!onnx.tensor<f32[B, 8]>, !onnx.tensor<f32[8, 16]>) -> !onnx.tensor<f32[B, 16]>
    "onnx.return"(%y, %z) {names = #onnx.value<["y", "z"]>, types = #onnx.value<[f32[B, 16], f32[B, 16]]>} : (!onnx.tensor<f32[B, 16]>, !onnx.tensor<f32[B, 16]>) -> ()
  }) {sym_name = #onnx.value<"annotated">, mesh = #onnx.value<{tp = 2}>} : () -> ()
}) : () -> ()
