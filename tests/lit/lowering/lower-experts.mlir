// RUN: opt-tool --pass=lower-experts %s | filecheck %s
// RUN: opt-tool --pass='lower-experts{target=tensorrt}' %s | filecheck %s --check-prefix=TENSORRT

// CHECK-LABEL:   @each_expert_takes_its_own_rows
// CHECK:         onnx.Split
// CHECK-COUNT-3: onnx.MatMul {{.*}} : f32[?, 4]
// CHECK-NEXT:    onnx.Concat
// CHECK-NEXT:    onnx.Gather {{.*}} : f32[R, 4]
onnx.graph @each_expert_takes_its_own_rows(%x: f32[R, 8], %experts: i64[R]) {
  %w = onnx.Constant random(1) : f32[3, 8, 4]
  %y = tensor.routed_matmul %x, %w, %experts : f32[R, 4]
  onnx.return %y
}

// CHECK-LABEL:      @idle_experts_are_not_cast
// CHECK:            onnx.NonZero
// CHECK:            onnx.Loop
// TENSORRT-LABEL:   @idle_experts_are_not_cast
// TENSORRT-COUNT-3: onnx.MatMul {{.*}} : bf16[?, 4]
onnx.graph @idle_experts_are_not_cast(%x: bf16[R, 8], %experts: i64[R]) {
  %w = onnx.Constant random(1) : bf16[3, 8, 4]
  %y = tensor.routed_matmul %x, %w, %experts : bf16[R, 4]
  onnx.return %y
}
