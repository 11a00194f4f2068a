onnx.graph @attention(%q: f32[1, 2, 4, 4], %k: f32[1, 2, 4, 4], %v: f32[1, 2, 4, 4]) {
  %kt = onnx.Transpose %k {perm = [0, 1, 3, 2]} : f32[1, 2, 4, 4]
  %scores = onnx.MatMul %q, %kt : f32[1, 2, 4, 4]
  %p = onnx.Softmax %scores {axis = -1} : f32[1, 2, 4, 4]
  %y = onnx.MatMul %p, %v : f32[1, 2, 4, 4]
  onnx.return %y
}
