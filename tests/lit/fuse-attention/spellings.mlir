// RUN: opt-tool --pass=fuse-attention --split-input-file %s | filecheck %s

// CHECK-LABEL: @scale_and_transpose_through_merged_dims
// CHECK-NEXT:  onnx.Attention %q, %k, %v {scale = 0.25} : f32[B, 4, S, 8]
// CHECK-NEXT:  onnx.return
onnx.graph @scale_and_transpose_through_merged_dims(%q: f32[B, 4, S, 8], %k: f32[B, 4, T, 8], %v: f32[B, 4, T, 8]) {
  %half = onnx.Constant 0.5 : f32[]
  %merged = onnx.Reshape %k : f32[4*B, T, 8]
  %turned = onnx.Transpose %merged {perm = [0, 2, 1]} : f32[4*B, 8, T]
  %kt = onnx.Reshape %turned : f32[B, 4, 8, T]
  %qs = onnx.Mul %q, %half : f32[B, 4, S, 8]
  %ks = onnx.Mul %kt, %half : f32[B, 4, 8, T]
  %s = onnx.MatMul %qs, %ks : f32[B, 4, S, T]
  %p = onnx.Softmax %s : f32[B, 4, S, T]
  %y = onnx.MatMul %p, %v : f32[B, 4, S, 8]
  onnx.return %y
}

// -----

// CHECK-LABEL: @softcap
// CHECK-NEXT:  onnx.Attention %q, %k, %v {scale = 1.0, softcap = 2.0}
onnx.graph @softcap(%q: f32[1, 4, S, 8], %k: f32[1, 4, T, 8], %v: f32[1, 4, T, 8]) {
  %cap = onnx.Constant 2.0 : f32[]
  %kt = onnx.Transpose %k {perm = [0, 1, 3, 2]} : f32[1, 4, 8, T]
  %s = onnx.MatMul %q, %kt : f32[1, 4, S, T]
  %small = onnx.Div %s, %cap : f32[1, 4, S, T]
  %bent = onnx.Tanh %small : f32[1, 4, S, T]
  %capped = onnx.Mul %bent, %cap : f32[1, 4, S, T]
  %p = onnx.Softmax %capped : f32[1, 4, S, T]
  %y = onnx.MatMul %p, %v : f32[1, 4, S, 8]
  onnx.return %y
}

// -----

// CHECK-LABEL: @einsum
// CHECK-NEXT:  onnx.Attention %q, %k, %v {scale = 1.0}
onnx.graph @einsum(%q: f32[B, 4, S, 8], %k: f32[B, 4, T, 8], %v: f32[B, 4, T, 8]) {
  %s = onnx.Einsum %q, %k {equation = "bhid,bhjd->bhij"} : f32[B, 4, S, T]
  %p = onnx.Softmax %s : f32[B, 4, S, T]
  %y = onnx.Einsum %p, %v {equation = "bhij,bhjd->bhid"} : f32[B, 4, S, 8]
  onnx.return %y
}
