onnx.graph @rewritten(%x: f32[B, 4], %z: f32[B, 4]) {
  %two = onnx.Constant 2.0 : f32[]
  %four = onnx.Constant 4.0 : f32[]
  %n = onnx.Neg %x : f32[B, 4]
  %m = onnx.Neg %n : f32[B, 4]
  %squared = onnx.Pow %m, %two : f32[B, 4]
  %quarter = onnx.Div %squared, %four : f32[B, 4]
  %up = onnx.Ceil %z : f32[B, 4]
  %rounded = onnx.Identity %up : f32[B, 4]
  %0 = onnx.LeakyRelu %z {alpha = 0.25} : f32[B, 4]
  %c, %d = onnx.Split %0 {axis = 1} : f32[B, 2], f32[B, 2]
  %capped = onnx.Clip %z, none, %two : f32[B, 4]
  %pairs = onnx.Reshape %x : f32[B, 2, 2]
  %soft = onnx.Softmax %z {axis = 1} : f32[B, 4]
  %log = onnx.Log %soft : f32[B, 4]
  onnx.return %quarter, %rounded, %c, %d, %capped, %pairs, %log
}
