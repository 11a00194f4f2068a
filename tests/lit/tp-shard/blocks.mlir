// RUN: opt-tool --pass=tp-shard %s | filecheck %s

// CHECK-LABEL: @row_bias_is_added_once
// CHECK:       %up = onnx.Constant take(random(f32, [8, 16], 1), 1, {{\[\[}}tp[0, 8], tp[8, 16]]]) : f32[8, 8]
// CHECK:       %[[PART:.*]] = onnx.Gemm %a, %down : f32[B, 8]
// CHECK-NEXT:  %[[SUM:.*]] = collective.all_reduce %[[PART]] {over = "tp"}
// CHECK-NEXT:  %y = onnx.Add %[[SUM]], %bias
onnx.graph @row_bias_is_added_once(%x: f32[B, 8]) {
  %up = onnx.Constant random(1) : f32[8, 16]
  %down = onnx.Constant random(2) : f32[16, 8]
  %bias = onnx.Constant random(3) : f32[8]
  %h = onnx.MatMul %x, %up : f32[B, 16]
  %a = onnx.Relu %h : f32[B, 16]
  %y = onnx.Gemm %a, %down, %bias : f32[B, 8]
  onnx.return %y
}

// CHECK-LABEL: @each_half_of_a_fused_weight_is_divided
// CHECK:       take({{.*}}, 1, {{\[\[}}tp[0, 8], tp[8, 16]], [tp[16, 24], tp[24, 32]]]) : f32[8, 16]
// CHECK:       %gate, %up = onnx.Split %h {axis = 1} : f32[B, 8], f32[B, 8]
onnx.graph @each_half_of_a_fused_weight_is_divided(%x: f32[B, 8]) {
  %both = onnx.Constant random(1) : f32[8, 32]
  %down = onnx.Constant random(2) : f32[16, 8]
  %h = onnx.MatMul %x, %both : f32[B, 32]
  %gate, %up = onnx.Split %h {axis = 1} : f32[B, 16], f32[B, 16]
  %a = onnx.Mul %gate, %up : f32[B, 16]
  %y = onnx.MatMul %a, %down : f32[B, 8]
  onnx.return %y
}

// CHECK-LABEL: @unequal_heads_and_their_cache
// CHECK-SAME:  %past: f32[B, tp[2, 1], P, 4]
// CHECK-SAME:  past = {axis = 1, over = "tp", ranges = {{\[\[\[}}0, 2]], {{\[\[}}2, 3]]]}
// CHECK:       onnx.Attention {{.*}} {kv_num_heads = tp[2, 1], q_num_heads = tp[4, 2]} : f32[B, S, tp[16, 8]]
// CHECK:       collective.all_reduce
onnx.graph @unequal_heads_and_their_cache(%x: f32[B, S, 24], %past: f32[B, 3, P, 4]) {
  %wq = onnx.Constant random(1) : f32[24, 24]
  %wk = onnx.Constant random(2) : f32[24, 12]
  %wo = onnx.Constant random(3) : f32[24, 24]
  %q = onnx.MatMul %x, %wq : f32[B, S, 24]
  %k = onnx.MatMul %x, %wk : f32[B, S, 12]
  %c, %keys, %values = onnx.Attention %q, %k, %k, none, %past, %past {q_num_heads = 6, kv_num_heads = 3} : f32[B, S, 24], f32[B, 3, P + S, 4], f32[B, 3, P + S, 4]
  %y = onnx.MatMul %c, %wo : f32[B, S, 24]
  onnx.return %y, %keys, %values
}

// CHECK-LABEL: @partial_sums_meet_before_they_are_reduced
// CHECK:       %[[BOTH:.*]] = onnx.Add %left.partial, %right.partial
// CHECK-NEXT:  collective.all_reduce %[[BOTH]]
// CHECK-NOT:   collective
onnx.graph @partial_sums_meet_before_they_are_reduced(%x: f32[B, 8]) {
  %w1 = onnx.Constant random(1) : f32[8, 16]
  %w2 = onnx.Constant random(2) : f32[16, 8]
  %w3 = onnx.Constant random(3) : f32[8, 16]
  %w4 = onnx.Constant random(4) : f32[16, 8]
  %a = onnx.MatMul %x, %w1 : f32[B, 16]
  %left = onnx.MatMul %a, %w2 : f32[B, 8]
  %b = onnx.MatMul %x, %w3 : f32[B, 16]
  %right = onnx.MatMul %b, %w4 : f32[B, 8]
  %residual = onnx.Add %x, %left : f32[B, 8]
  %y = onnx.Add %residual, %right : f32[B, 8]
  onnx.return %y
}

// CHECK-LABEL: @a_norm_reduces_its_statistic
// CHECK:       %[[SQUARES:.*]] = onnx.ReduceSum {{.*}} : f32[B, 1]
// CHECK-NEXT:  collective.all_reduce %[[SQUARES]]
onnx.graph @a_norm_reduces_its_statistic(%x: f32[B, 8]) {
  %up = onnx.Constant random(1) : f32[8, 16]
  %gain = onnx.Constant random(2) : f32[16]
  %down = onnx.Constant random(3) : f32[16, 8]
  %h = onnx.MatMul %x, %up : f32[B, 16]
  %n = onnx.RMSNormalization %h, %gain : f32[B, 16]
  %y = onnx.MatMul %n, %down : f32[B, 8]
  onnx.return %y
}

// CHECK-LABEL: @a_tied_table_is_divided_once
// CHECK:       %table = onnx.Constant take({{.*}}) : f32[tp[17, 16], 8]
// CHECK-NOT:   take(
// CHECK:       onnx.Gather %table
// CHECK:       collective.all_reduce
// CHECK:       onnx.Gemm %h, %table
// CHECK:       onnx.Pad {{.*}} : f32[S, 17]
// CHECK-NEXT:  collective.all_gather {{.*}} : f32[S, 34]
// CHECK:       onnx.Slice {{.*}} : f32[S, 33]
onnx.graph @a_tied_table_is_divided_once(%ids: i64[S]) {
  %table = onnx.Constant random(1) : f32[33, 8]
  %h = onnx.Gather %table, %ids : f32[S, 8]
  %logits = onnx.Gemm %h, %table {transB = 1} : f32[S, 33]
  onnx.return %logits
}

// CHECK-LABEL: @an_annotation_wins
// CHECK-SAME:  mesh = {tp = 4}
// CHECK:       %w = onnx.Constant take({{.*}}) : f32[2, 16]
// CHECK:       collective.all_reduce
onnx.graph @an_annotation_wins(%x: f32[B, 8]) attributes {mesh = {tp = 4}} {
  %w = onnx.Constant random(1) : f32[8, 16]
  %rows = collective.shard %w {over = "tp", axis = 0} : f32[8, 16]
  %y = onnx.MatMul %x, %rows : f32[B, 16]
  onnx.return %y
}
