// RUN: opt-tool --pass=fuse-gqa --split-input-file %s | filecheck %s

// CHECK-LABEL: @repeat_and_cache
// CHECK:       %y, %keys, %values = onnx.Attention %q, %k, %v, none, %past_k, %past_v
// CHECK-NEXT:  onnx.return %y, %keys, %values
onnx.graph @repeat_and_cache(%q: f32[B, 4, S, 8], %k: f32[B, 2, S, 8], %v: f32[B, 2, S, 8],
                             %past_k: f32[B, 2, P, 8], %past_v: f32[B, 2, P, 8]) {
  %two = onnx.Constant [2] : i64[1]
  %keys = onnx.Concat %past_k, %k {axis = -2} : f32[B, 2, P + S, 8]
  %values = onnx.Concat %past_v, %v {axis = 2} : f32[B, 2, P + S, 8]
  %k1 = onnx.Unsqueeze %keys, %two : f32[B, 2, 1, P + S, 8]
  %k2 = onnx.Expand %k1 : f32[B, 2, 2, P + S, 8]
  %k4 = onnx.Reshape %k2 : f32[B, 4, P + S, 8]
  %each = onnx.Constant [0, 0, 1, 1] : i64[4]
  %v4 = onnx.Gather %values, %each {axis = 1} : f32[B, 4, P + S, 8]
  %y = onnx.Attention %q, %k4, %v4 : f32[B, 4, S, 8]
  onnx.return %y, %keys, %values
}

// -----

// CHECK-LABEL: @causal_keeps_the_cache_outside
// CHECK:       onnx.Attention %q, %keys, %keys {is_causal = 1}
onnx.graph @causal_keeps_the_cache_outside(%q: f32[B, 4, S, 8], %k: f32[B, 1, S, 8], %past: f32[B, 1, P, 8]) {
  %keys = onnx.Concat %past, %k {axis = 2} : f32[B, 1, P + S, 8]
  %k4 = onnx.Expand %keys : f32[B, 4, P + S, 8]
  %y = onnx.Attention %q, %k4, %k4 {is_causal = 1} : f32[B, 4, S, 8]
  onnx.return %y
}

// -----

// CHECK-LABEL: @repeat_before_the_transpose
// CHECK-NEXT:  %[[KV:.*]] = onnx.Transpose %kv {perm = [0, 2, 1, 3]} : f32[B, 2, T, 8]
// CHECK-NEXT:  onnx.Attention %q, %[[KV]], %[[KV]]
onnx.graph @repeat_before_the_transpose(%q: f32[B, 4, S, 8], %kv: f32[B, T, 2, 8]) {
  %each = onnx.Constant [0, 0, 1, 1] : i64[4]
  %all = onnx.Gather %kv, %each {axis = 2} : f32[B, T, 4, 8]
  %heads = onnx.Transpose %all {perm = [0, 2, 1, 3]} : f32[B, 4, T, 8]
  %y = onnx.Attention %q, %heads, %heads : f32[B, 4, S, 8]
  onnx.return %y
}

// -----

// CHECK-LABEL: @repeat_at_rank_3
// CHECK:       onnx.Attention %q, %kv, %kv {{.*}}kv_num_heads = 2
onnx.graph @repeat_at_rank_3(%q: f32[B, S, 32], %kv: f32[B, T, 16]) {
  %parted = onnx.Reshape %kv : f32[B, T, 2, 1, 8]
  %copied = onnx.Expand %parted : f32[B, T, 2, 2, 8]
  %all = onnx.Reshape %copied : f32[B, T, 32]
  %y = onnx.Attention %q, %all, %all {q_num_heads = 4, kv_num_heads = 4} : f32[B, S, 32]
  onnx.return %y
}

// -----

// CHECK-LABEL: @tiled_order_is_not_a_repeat
// CHECK:       onnx.Attention %q, %tiled, %tiled
onnx.graph @tiled_order_is_not_a_repeat(%q: f32[B, 4, S, 8], %kv: f32[B, 2, T, 8]) {
  %times = onnx.Constant [1, 2, 1, 1] : i64[4]
  %tiled = onnx.Tile %kv, %times : f32[B, 4, T, 8]
  %y = onnx.Attention %q, %tiled, %tiled : f32[B, 4, S, 8]
  onnx.return %y
}
