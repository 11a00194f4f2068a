// RUN: opt-tool --pass='ep-shard{over=tp},tp-shard' %s | filecheck %s

// A placed stack is large enough to be taken for a table, which tp-shard must leave alone.
// CHECK: onnx.Constant {{.*}} : f32[4, 4096, 4096]
// CHECK: tensor.routed_matmul
onnx.graph @main(%x: f32[R, 4096], %experts: i64[R]) {
  %w = onnx.Constant random(1) : f32[8, 4096, 4096]
  %y = tensor.routed_matmul %x, %w, %experts : f32[R, 4096]
  onnx.return %y
}
