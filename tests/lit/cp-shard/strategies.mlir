// RUN: opt-tool --pass=cp-shard %s | filecheck %s --check-prefix=GATHER
// RUN: opt-tool --pass='cp-shard{strategy=ulysses}' %s | filecheck %s --check-prefix=ULYSSES
// RUN: opt-tool --pass='cp-shard{strategy=tensorrt}' %s | filecheck %s --check-prefix=TENSORRT

// GATHER-LABEL: @static
// GATHER-COUNT-2: collective.all_gather {{.*}} {axis = 2, over = "cp"} : f32[B, 4, 8, 4]
// GATHER:       onnx.Attention {{.*}} : f32[B, 4, 4, 4]
// GATHER-NEXT:  collective.all_gather

// ULYSSES-LABEL: @static
// ULYSSES-COUNT-3: collective.all_to_all {{.*}} {concat_axis = 2, over = "cp", split_axis = 1}
// ULYSSES:      onnx.Attention {{.*}} : f32[B, 2, 8, 4]
// ULYSSES-NEXT: collective.all_to_all {{.*}} {concat_axis = 1, over = "cp", split_axis = 2}

// TENSORRT-LABEL: @static
// TENSORRT-NOT: all_gather
// TENSORRT:     onnx.custom "trt::Attention" %q, %k, %v {nb_rank = 2} : f32[B, 4, 4, 4]
onnx.graph @static(%x: f32[B, 4, 8, 4]) {
  %wq = onnx.Constant random(1) : f32[4, 4]
  %wk = onnx.Constant random(2) : f32[4, 4]
  %wv = onnx.Constant random(3) : f32[4, 4]
  %q = onnx.MatMul %x, %wq : f32[B, 4, 8, 4]
  %k = onnx.MatMul %x, %wk : f32[B, 4, 8, 4]
  %v = onnx.MatMul %x, %wv : f32[B, 4, 8, 4]
  %y = onnx.Attention %q, %k, %v : f32[B, 4, 8, 4]
  onnx.return %y
}

// GATHER-LABEL: @causal_mask_is_written_out_for_each_ranks_queries
// GATHER:       onnx.dims {values = [cp[0, ceildiv(S, 2)]]}
// GATHER:       %[[MASK:.*]] = onnx.LessOrEqual {{.*}} : bool[ceildiv(S, 2), S]
// GATHER-NEXT:  onnx.Attention {{.*}}, %k, %v, %[[MASK]] : f32[B, 4, ceildiv(S, 2), 4]
// GATHER-NEXT:  collective.all_gather {{.*}} : f32[B, 4, 2*ceildiv(S, 2), 4]
// GATHER:       onnx.Slice {{.*}} : f32[B, 4, S, 4]
onnx.graph @causal_mask_is_written_out_for_each_ranks_queries(
    %q: f32[B, 4, S, 4], %k: f32[B, 4, S, 4], %v: f32[B, 4, S, 4]) {
  %y = onnx.Attention %q, %k, %v {is_causal = 1} : f32[B, 4, S, 4]
  onnx.return %y
}
