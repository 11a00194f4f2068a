// RUN: opt-tool --pass='stream-memory{weights=off-chip,consecutive:4,min-sharded:2}' %s | filecheck %s

// Of 8 replicas, {0..3} and {4..7} each hold the weight once. The gradient is scattered within
// them, and completed within {0, 4}, {1, 5}, {2, 6} and {3, 7}.
// CHECK:      %w = memory.load {{.*}} : f32[4]
// CHECK:      %[[WHOLE:.*]] = memory.gather %w {group = "consecutive:4", over = "dp"} : f32[5, 3]
// CHECK:      onnx.MatMul %x, %[[WHOLE]]
// CHECK:      %[[PADDED:.*]] = onnx.Pad {{.*}} : f32[16]
// CHECK:      %[[PART:.*]] = collective.reduce_scatter %[[PADDED]] {axis = 0, group = "consecutive:4", over = "dp", reduce = "avg"} : f32[4]
// CHECK-NEXT: %[[SUM:.*]] = collective.all_reduce %[[PART]] {group = "orthogonal:2", over = "dp", reduce = "avg"} : f32[4]
// CHECK-NEXT: %step = onnx.Mul %[[SUM]], %rate : f32[4]
// CHECK:      %new = onnx.Sub %{{.*}}, %step : f32[4]
// CHECK-NEXT: %w1 = memory.update %{{.*}}, %new : f32[4]
// CHECK-NEXT: memory.store %w.buffer, %w1
onnx.graph @sgd(%x: f32[2, 5], %rate: f32[]) attributes {mesh = {dp = 8}} {
  %w = memory.variable {value = random(f32, [5, 3], 1)} : f32[5, 3]
  %y = onnx.MatMul %x, %w : f32[2, 3]
  memory.loss %y
  %local = onnx.Gemm %x, %y {transA = 1} : f32[5, 3]
  %gradient = collective.all_reduce %local {over = "dp", reduce = "avg"} : f32[5, 3]
  %step = onnx.Mul %gradient, %rate : f32[5, 3]
  %new = onnx.Sub %w, %step : f32[5, 3]
  %w1 = memory.update %w, %new : f32[5, 3]
  onnx.return %y
}
