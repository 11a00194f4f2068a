// RUN: opt-tool --pass=decompose-contrib %s | filecheck %s

// CHECK-LABEL: @attention_becomes_the_standard_op
// CHECK-NOT:   com.microsoft
// CHECK:       onnx.Attention {{.*}} : f32[B, 2, S, 4]
// CHECK-NOT:   com.microsoft
onnx.graph @attention_becomes_the_standard_op(%q: f32[B, S, 8], %k: f32[B, S, 8], %v: f32[B, S, 8]) {
  %y = onnx.custom "com.microsoft::MultiHeadAttention" %q, %k, %v {num_heads = 2} : f32[B, S, 8]
  onnx.return %y
}
