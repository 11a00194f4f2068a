"builtin.module"() ({
  "onnx.graph"() ({
  ^bb0(%x: !onnx.tensor<f32[2, 4]>):
    %listed = "onnx.Constant"() {value = #onnx.value<dense(f32, [4], [1.5, -2.0, 0.25, 3.0])>} : () -> !onnx.tensor<f32[4]>
    %bytes = "onnx.Constant"() {value = #onnx.value<dense(f32, [], 1.0)>} : () -> !onnx.tensor<f32[]>
    %noise = "onnx.Constant"() {value = #onnx.value<random(f32, [2, 4], 7)>} : () -> !onnx.tensor<f32[2, 4]>
    %filled = "onnx.Constant"() {value = #onnx.value<fill(f32, [2, 4], 0.5)>} : () -> !onnx.tensor<f32[2, 4]>
    %taken = "onnx.Constant"() {value = #onnx.value<take(random(f32, [2, 8], 1), 1, [[0, 1], [5, 8]])>} : () -> !onnx.tensor<f32[2, 4]>
    %turned = "onnx.Constant"() {value = #onnx.value<transpose(random(f32, [4, 2], 2), [1, 0])>} : () -> !onnx.tensor<f32[2, 4]>
    %reshaped = "onnx.Constant"() {value = #onnx.value<reshape(random(f32, [8], 3), [2, 4])>} : () -> !onnx.tensor<f32[2, 4]>
    %widened = "onnx.Constant"() {value = #onnx.value<cast(random(f16, [2, 4], 4), f32)>} : () -> !onnx.tensor<f32[2, 4]>
    %joined = "onnx.Constant"() {value = #onnx.value<concat([random(f32, [1, 4], 5), random(f32, [1, 4], 6)], 0)>} : () -> !onnx.tensor<f32[2, 4]>
    %y = "onnx.Sum"(%x, %listed, %bytes, %noise, %filled, %taken, %turned, %reshaped, %widened, %joined) : (!onnx.tensor<f32[2, 4]>, !onnx.tensor<f32[4]>, !onnx.tensor<f32[]>, !onnx.tensor<f32[2, 4]>, !onnx.tensor<f32[2, 4]>, !onnx.tensor<f32[2, 4]>, !onnx.tensor<f32[2, 4]>, !onnx.tensor<f32[2, 4]>, !onnx.tensor<f32[2, 4]>, !onnx.tensor<f32[2, 4]>) -> !onnx.tensor<f32[2, 4]>
    "onnx.return"(%y) {names = #onnx.value<["y"]>, types = #onnx.value<[f32[2, 4]]>} : (!onnx.tensor<f32[2, 4]>) -> ()
  }) {sym_name = #onnx.value<"weights">} : () -> ()
}) : () -> ()
