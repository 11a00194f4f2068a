"builtin.module"() ({
  "onnx.graph"() ({
  ^bb0(%x: !onnx.tensor<f32[B, 4]>, %z: !onnx.tensor<f32[B, 4]>):
    %two = "onnx.Constant"() {value = #onnx.value<dense(f32, [], 2.0)>} : () -> !onnx.tensor<f32[]>
    %four = "onnx.Constant"() {value = #onnx.value<dense(f32, [], 4.0)>} : () -> !onnx.tensor<f32[]>
    %n = "onnx.Neg"(%x) : (!onnx.tensor<f32[B, 4]>) -> !onnx.tensor<f32[B, 4]>
    %m = "onnx.Neg"(%n) : (!onnx.tensor<f32[B, 4]>) -> !onnx.tensor<f32[B, 4]>
    %squared = "onnx.Pow"(%m, %two) : (!onnx.tensor<f32[B, 4]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[B, 4]>
    %quarter = "onnx.Div"(%squared, %four) : (!onnx.tensor<f32[B, 4]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[B, 4]>
    %up = "onnx.Ceil"(%z) : (!onnx.tensor<f32[B, 4]>) -> !onnx.tensor<f32[B, 4]>
    %wide = "onnx.Cast"(%up) {to = #onnx.value<f64>} : (!onnx.tensor<f32[B, 4]>) -> !onnx.tensor<f64[B, 4]>
    %narrow = "onnx.Cast"(%wide) {to = #onnx.value<f32>} : (!onnx.tensor<f64[B, 4]>) -> !onnx.tensor<f32[B, 4]>
    %rounded = "onnx.Floor"(%narrow) : (!onnx.tensor<f32[B, 4]>) -> !onnx.tensor<f32[B, 4]>
    %a, %b = "onnx.Split"(%z) {axis = #onnx.value<1>} : (!onnx.tensor<f32[B, 4]>) -> (!onnx.tensor<f32[B, 2]>, !onnx.tensor<f32[B, 2]>)
    %c = "onnx.LeakyRelu"(%a) {alpha = #onnx.value<0.25>} : (!onnx.tensor<f32[B, 2]>) -> !onnx.tensor<f32[B, 2]>
    %d = "onnx.LeakyRelu"(%b) {alpha = #onnx.value<0.25>} : (!onnx.tensor<f32[B, 2]>) -> !onnx.tensor<f32[B, 2]>
    %capped = "onnx.Clip"(%z, %two) <{absent = #onnx.value<[1]>}> : (!onnx.tensor<f32[B, 4]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[B, 4]>
    %one = "onnx.Constant"() {value = #onnx.value<dense(i64, [1], [1])>} : () -> !onnx.tensor<i64[1]>
    %lifted = "onnx.Unsqueeze"(%x, %one) : (!onnx.tensor<f32[B, 4]>, !onnx.tensor<i64[1]>) -> !onnx.tensor<f32[B, 1, 4]>
    %pairs = "onnx.Reshape"(%lifted) : (!onnx.tensor<f32[B, 1, 4]>) -> !onnx.tensor<f32[B, 2, 2]>
    %soft = "onnx.Softmax"(%z) {axis = #onnx.value<1>} : (!onnx.tensor<f32[B, 4]>) -> !onnx.tensor<f32[B, 4]>
    %log = "onnx.Log"(%soft) : (!onnx.tensor<f32[B, 4]>) -> !onnx.tensor<f32[B, 4]>
    "onnx.return"(%quarter, %rounded, %c, %d, %capped, %pairs, %log) {names = #onnx.value<["quarter", "rounded", "c", "d", "capped", "pairs", "log"]>, types = #onnx.value<[f32[B, 4], f32[B, 4], f32[B, 2], f32[B, 2], f32[B, 4], f32[B, 2, 2], f32[B, 4]]>} : (!onnx.tensor<f32[B, 4]>, !onnx.tensor<f32[B, 4]>, !onnx.tensor<f32[B, 2]>, !onnx.tensor<f32[B, 2]>, !onnx.tensor<f32[B, 4]>, !onnx.tensor<f32[B, 2, 2]>, !onnx.tensor<f32[B, 4]>) -> ()
  }) {sym_name = #onnx.value<"rewritten">} : () -> ()
}) : () -> ()
