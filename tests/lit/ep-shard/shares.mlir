// RUN: opt-tool --pass='ep-shard{shares=3,1}' %s | filecheck %s

// CHECK: onnx.Constant {{.*}} : f32[ep[6, 2], 4, 16]
onnx.graph @main(%x: f32[R, 4], %experts: i64[R]) {
  %w = onnx.Constant random(1) : f32[8, 4, 16]
  %y = tensor.routed_matmul %x, %w, %experts : f32[R, 16]
  onnx.return %y
}
