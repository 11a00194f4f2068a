onnx.graph @rewritten(%x: f32[B, 4], %z: f32[B, 4]) {
  %two = onnx.Constant 2.0 : f32[]
  %squared = onnx.Mul %x, %x : f32[B, 4]
  %0 = onnx.Constant 0.25 : f32[]
  %quarter = onnx.Mul %squared, %0 : f32[B, 4]
  %up = onnx.Ceil %z : f32[B, 4]
  %wide = onnx.Cast %up {to = f64} : f64[B, 4]
  %narrow = onnx.Cast %wide {to = f32} : f32[B, 4]
  %rounded = onnx.Floor %narrow : f32[B, 4]
  %a, %b = onnx.Split %z {axis = 1} : f32[B, 2], f32[B, 2]
  %c = onnx.LeakyRelu %a {alpha = 0.25} : f32[B, 2]
  %d = onnx.LeakyRelu %b {alpha = 0.25} : f32[B, 2]
  %capped = onnx.Min %z, %two : f32[B, 4]
  %one = onnx.Constant [1] : i64[1]
  %lifted = onnx.Unsqueeze %x, %one : f32[B, 1, 4]
  %pairs = onnx.Reshape %lifted : f32[B, 2, 2]
  %log = onnx.LogSoftmax %z {axis = -1} : f32[B, 4]
  onnx.return %quarter, %rounded, %c, %d, %capped, %pairs, %log
}
