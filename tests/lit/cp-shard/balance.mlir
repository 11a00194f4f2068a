// RUN: opt-tool --pass='cp-shard{balance}' --print-ir-after=shard-propagate %s 2>&1 | filecheck %s

// CHECK-LABEL: @any_length
// CHECK: onnx.Attention {{.*}} shard<cp, 2 = [2 zigzag] of S>
onnx.graph @any_length(%q: f32[B, 4, S, 4], %k: f32[B, 4, S, 4], %v: f32[B, 4, S, 4]) {
  %y = onnx.Attention %q, %k, %v {is_causal = 1} : f32[B, 4, S, 4]
  onnx.return %y
}

// CHECK-LABEL: @static_length
// CHECK: onnx.Attention {{.*}} shard<cp, 2 = [0:1, 3:4 | 1:3] of 4 x 2>
onnx.graph @static_length(%q: f32[B, 4, 8, 4], %k: f32[B, 4, 8, 4], %v: f32[B, 4, 8, 4]) {
  %y = onnx.Attention %q, %k, %v {is_causal = 1} : f32[B, 4, 8, 4]
  onnx.return %y
}
