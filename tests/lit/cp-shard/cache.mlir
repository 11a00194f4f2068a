// RUN: opt-tool --pass='cp-shard{tokens=false}' %s | filecheck %s

// CHECK-LABEL: @each_rank_attends_over_its_own_keys
// CHECK:      %past_k: f32[B, 2, cp[ceildiv(P, 2), floordiv(P, 2)], 4]
// CHECK:      length = "mask.shape[1] - q.shape[2]"
// CHECK:      onnx.MatMul {{.*}} : f32[B, 2, 2*S, cp[ceildiv(P + S, 2), floordiv(P + S, 2)]]
// CHECK:      collective.all_gather {{.*}} : f32[2, 2, B, 4, S, 1]
// CHECK:      collective.all_reduce {{.*}} : f32[B, 2, 2*S, 4]
// CHECK-NOT:  collective.
onnx.graph @each_rank_attends_over_its_own_keys(
    %q: f32[B, 4, S, 4], %k: f32[B, 2, S, 4], %v: f32[B, 2, S, 4], %mask: bool[S, P + S],
    %past_k: f32[B, 2, P, 4], %past_v: f32[B, 2, P, 4]) {
  %y, %all_k, %all_v = onnx.Attention %q, %k, %v, %mask, %past_k, %past_v
      : f32[B, 4, S, 4], f32[B, 2, P + S, 4], f32[B, 2, P + S, 4]
  onnx.return %y, %all_k, %all_v
}
