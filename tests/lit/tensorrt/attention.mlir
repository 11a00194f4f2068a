// RUN: opt-tool --target tensorrt --lower --no-locations %s | filecheck %s
// RUN: opt-tool --pass=lower-for-tensorrt --no-locations %s | filecheck %s

// CHECK-LABEL: @causal_alone_stays_an_attribute
// CHECK-NEXT:  "trt::Attention" %q, %k, %v {TRT_decomposable = 1, is_causal = 1}
onnx.graph @causal_alone_stays_an_attribute(%q: f16[B, 4, S, 8], %k: f16[B, 2, S, 8], %v: f16[B, 2, S, 8]) {
  %y = onnx.Attention %q, %k, %v {is_causal = 1} : f16[B, 4, S, 8]
  onnx.return %y
}

// CHECK-LABEL: @cache_goes_outside_and_shifts_the_diagonal
// CHECK:       onnx.dims {values = [P]}
// CHECK:       %[[MASK:.*]] = onnx.LessOrEqual {{.*}} : bool[S, P + S]
// CHECK-DAG:   %keys = onnx.Concat %pk, %k {axis = 2}
// CHECK-DAG:   %values = onnx.Concat %pv, %v {axis = 2}
// CHECK:       "trt::Attention" %q, %keys, %values, %[[MASK]] {TRT_decomposable = 1, is_causal = 0}
// CHECK-NEXT:  onnx.return
onnx.graph @cache_goes_outside_and_shifts_the_diagonal(
    %q: f32[B, 4, S, 8], %k: f32[B, 2, S, 8], %v: f32[B, 2, S, 8],
    %pk: f32[B, 2, P, 8], %pv: f32[B, 2, P, 8]) {
  %y, %keys, %values = onnx.Attention %q, %k, %v, none, %pk, %pv {is_causal = 1}
      : f32[B, 4, S, 8], f32[B, 2, P + S, 8], f32[B, 2, P + S, 8]
  onnx.return %y, %keys, %values
}

// CHECK-LABEL: @layers_share_one_folded_mask
// CHECK:       %[[MASK:.*]] = onnx.And
// CHECK-NEXT:  "trt::Attention" %q, %k, %v, %[[MASK]]
// CHECK:       %a = onnx.Where %[[SEES_A_KEY:[0-9]+]],
// CHECK-NEXT:  "trt::Attention" %a, %k, %v, %[[MASK]]
// CHECK-NEXT:  %b = onnx.Where %[[SEES_A_KEY]],
onnx.graph @layers_share_one_folded_mask(
    %q: f32[B, 4, S, 8], %k: f32[B, 2, S, 8], %v: f32[B, 2, S, 8], %m: bool[B, 1, S, S]) {
  %a = onnx.Attention %q, %k, %v, %m {is_causal = 1} : f32[B, 4, S, 8]
  %b = onnx.Attention %a, %k, %v, %m {is_causal = 1} : f32[B, 4, S, 8]
  onnx.return %b
}

// CHECK-LABEL: @soft_cap_needs_plain_ops
// CHECK-NOT:   Attention
// CHECK:       onnx.Tanh
// CHECK:       onnx.Softmax
// CHECK-NOT:   Attention
onnx.graph @soft_cap_needs_plain_ops(%q: f32[B, 4, S, 8], %k: f32[B, 2, S, 8], %v: f32[B, 2, S, 8]) {
  %y = onnx.Attention %q, %k, %v {softcap = 30.0} : f32[B, 4, S, 8]
  onnx.return %y
}

// CHECK-LABEL: @rotary_tables_are_expanded
// CHECK-NEXT:  onnx.Expand %cos : f32[B, S, 4]
// CHECK-NEXT:  onnx.Expand %sin : f32[B, S, 4]
onnx.graph @rotary_tables_are_expanded(%x: f32[B, 4, S, 8], %cos: f32[1, S, 4], %sin: f32[1, S, 4]) {
  %y = onnx.RotaryEmbedding %x, %cos, %sin : f32[B, 4, S, 8]
  onnx.return %y
}
