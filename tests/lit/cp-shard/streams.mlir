// RUN: opt-tool --pass=cp-shard --ranks 2 %s | filecheck %s

// CHECK-LABEL: @joint_queries_stay_in_their_streams
// CHECK-NOT:   onnx.Split
// CHECK:       %[[KEYS:.*]] = onnx.Concat {{.*}} : f32[1, 2, S + T, 4]
// CHECK:       onnx.Attention %{{.*}}, %[[KEYS]], %[[KEYS]]
// CHECK:       onnx.Attention %{{.*}}, %[[KEYS]], %[[KEYS]]
// CHECK-NOT:   onnx.Split
onnx.graph @joint_queries_stay_in_their_streams(%s: f32[1, 2, S, 4], %t: f32[1, 2, T, 4]) {
  %w = onnx.Constant random(1) : f32[4, 4]
  %a = onnx.MatMul %s, %w : f32[1, 2, S, 4]
  %b = onnx.MatMul %t, %w : f32[1, 2, T, 4]
  %joint = onnx.Concat %a, %b {axis = 2} : f32[1, 2, S + T, 4]
  %mixed = onnx.Attention %joint, %joint, %joint : f32[1, 2, S + T, 4]
  %c, %d = onnx.Split %mixed {axis = 2} : f32[1, 2, S, 4], f32[1, 2, T, 4]
  %y = onnx.MatMul %c, %w : f32[1, 2, S, 4]
  %z = onnx.MatMul %d, %w : f32[1, 2, T, 4]
  onnx.return %y, %z
}
