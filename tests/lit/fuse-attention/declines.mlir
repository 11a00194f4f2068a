// RUN: opt-tool --pass=fuse-attention %s 2>&1 | filecheck %s

// CHECK-DAG: remark: attention stays unfused: its scores or weights are also an output
// CHECK-DAG: onnx.Softmax
onnx.graph @weights_are_an_output(%q: f32[B, 4, S, 8], %kt: f32[B, 4, 8, T], %v: f32[B, 4, T, 8]) {
  %s = onnx.MatMul %q, %kt : f32[B, 4, S, T]
  %p = onnx.Softmax %s : f32[B, 4, S, T]
  %y = onnx.MatMul %p, %v : f32[B, 4, S, 8]
  onnx.return %y, %p
}
