// RUN: opt-tool --target tensorrt --lower --no-locations %s | filecheck %s

// CHECK-LABEL: @skip_layer_norm_returns_its_sum
// CHECK-NEXT:  %[[SKIPPED:.*]] = onnx.Add %x, %skip
// CHECK-NEXT:  %[[SUM:.*]] = onnx.Add %[[SKIPPED]], %bias
// CHECK-NEXT:  %y = onnx.RMSNormalization %[[SUM]], %scale {epsilon = 1.0e-12}
// CHECK-NEXT:  onnx.return %y, %[[SUM]]
onnx.graph @skip_layer_norm_returns_its_sum(
    %x: f32[B, S, 8], %skip: f32[B, S, 8], %scale: f32[8], %bias: f32[8]) {
  %y, %mean, %deviation, %sum = onnx.custom "com.microsoft::SkipSimplifiedLayerNormalization" %x, %skip, %scale, %bias
      : f32[B, S, 8], none, none, f32[B, S, 8]
  onnx.return %y, %sum
}

// CHECK-LABEL: @a_cache_that_only_grows_is_concatenated
// CHECK:       onnx.Split %qkv {axis = 2} : f32[1, S, 64], f32[1, S, 32], f32[1, S, 32]
// CHECK:       %keys = onnx.Concat %pk
// CHECK:       %values = onnx.Concat %pv
// CHECK-NOT:   GatherElements
// CHECK:       "trt::Attention" %{{.*}}, %keys, %values
onnx.graph @a_cache_that_only_grows_is_concatenated(
    %qkv: f32[1, S, 128], %pk: f32[1, 2, P, 16], %pv: f32[1, 2, P, 16]) {
  %last = onnx.dims {values = [P + S - 1]} : i32[1]
  %total = onnx.dims {values = [P + S]} : i32[]
  %y, %keys, %values = onnx.custom "com.microsoft::GroupQueryAttention" %qkv, none, none, %pk, %pv, %last, %total
      {kv_num_heads = 2, num_heads = 4}
      : f32[1, S, 64], f32[1, 2, P + S, 16], f32[1, 2, P + S, 16]
  onnx.return %y, %keys, %values
}
