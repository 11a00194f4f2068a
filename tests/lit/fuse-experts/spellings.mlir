// RUN: opt-tool --pass=fuse-experts %s | filecheck %s

// CHECK-LABEL: @gathered_weights_are_not_copied
// CHECK-NOT:   f32[T, 8, 4]
// CHECK:       tensor.routed_matmul {{.*}} : f32[T, 4]
// CHECK-NOT:   onnx.MatMul
onnx.graph @gathered_weights_are_not_copied(%x: f32[T, 1, 8], %scores: f32[T, 3]) {
  %chosen = onnx.ArgMax %scores {axis = 1, keepdims = 0} : i64[T]
  %w = onnx.Constant random(1) : f32[3, 8, 4]
  %matrices = onnx.Gather %w, %chosen : f32[T, 8, 4]
  %y = onnx.MatMul %x, %matrices : f32[T, 1, 4]
  onnx.return %y
}

// CHECK-LABEL: @a_masked_product_runs_the_chosen_experts
// CHECK:       tensor.routed_matmul {{.*}} : f32[2*T, 4]
// CHECK-NOT:   onnx.MatMul
// CHECK:       onnx.ReduceSum
onnx.graph @a_masked_product_runs_the_chosen_experts(%x: f32[T, 8], %scores: f32[T, 5]) {
  %k = onnx.Constant [2] : i64[1]
  %best, %chosen = onnx.TopK %scores, %k : f32[T, 2], i64[T, 2]
  %zero = onnx.Constant 0.0 : f32[]
  %zeros = onnx.Expand %zero : f32[T, 5]
  %gates = onnx.ScatterElements %zeros, %chosen, %best {axis = 1} : f32[T, 5]
  %w = onnx.Constant random(1) : f32[5, 8, 4]
  %all = onnx.MatMul %x, %w : f32[5, T, 4]
  %y = onnx.Einsum %gates, %all {equation = "te,etn->tn"} : f32[T, 4]
  onnx.return %y
}

// CHECK-LABEL: @a_product_with_all_scores_stays
// CHECK-NOT:   tensor.routed_matmul
// CHECK:       onnx.MatMul
onnx.graph @a_product_with_all_scores_stays(%x: f32[T, 8], %scores: f32[T, 5]) {
  %gates = onnx.Softmax %scores : f32[T, 5]
  %w = onnx.Constant random(1) : f32[5, 8, 4]
  %all = onnx.MatMul %x, %w : f32[5, T, 4]
  %y = onnx.Einsum %gates, %all {equation = "te,etn->tn"} : f32[T, 4]
  onnx.return %y
}

// CHECK-LABEL: @a_loop_stacks_its_weights
// CHECK:       %[[W:.*]] = onnx.Constant concat({{.*}} : f32[2, 8, 4]
// CHECK:       tensor.routed_matmul %x, %[[W]], {{.*}} : f32[T, 4]
// CHECK-NOT:   onnx.MatMul
onnx.graph @a_loop_stacks_its_weights(%x: f32[T, 8], %chosen: i64[T, 1]) {
  %zero = onnx.Constant 0.0 : f32[]
  %first = onnx.Constant 0 : i64[]
  %w0 = onnx.Constant random(1) : f32[8, 4]
  %y0 = onnx.MatMul %x, %w0 : f32[T, 4]
  %is0 = onnx.Equal %chosen, %first : bool[T, 1]
  %term0 = onnx.Where %is0, %y0, %zero : f32[T, 4]
  %second = onnx.Constant 1 : i64[]
  %w1 = onnx.Constant random(2) : f32[8, 4]
  %y1 = onnx.MatMul %x, %w1 : f32[T, 4]
  %is1 = onnx.Equal %chosen, %second : bool[T, 1]
  %term1 = onnx.Where %is1, %y1, %zero : f32[T, 4]
  %y = onnx.Add %term0, %term1 : f32[T, 4]
  onnx.return %y
}

// CHECK-LABEL: @a_split_at_run_time_goes
// CHECK-NOT:   onnx.Split
// CHECK:       %[[Y:.*]] = tensor.routed_matmul %x, {{.*}} : f32[T, 4]
// CHECK-NEXT:  onnx.return %[[Y]]
onnx.graph @a_split_at_run_time_goes(%x: f32[T, 8], %sizes: i64[2]) {
  %x0, %x1 = onnx.Split %x, %sizes : f32[?0, 8], f32[?1, 8]
  %w0 = onnx.Constant random(1) : f32[8, 4]
  %y0 = onnx.MatMul %x0, %w0 : f32[?0, 4]
  %w1 = onnx.Constant random(2) : f32[8, 4]
  %y1 = onnx.MatMul %x1, %w1 : f32[?1, 4]
  %y = onnx.Concat %y0, %y1 {axis = 0} : f32[?0 + ?1, 4]
  onnx.return %y
}

// CHECK-LABEL: @the_kernel_is_taken_apart
// CHECK:       onnx.TopK
// CHECK:       tensor.routed_matmul {{.*}} : f32[2*T, 16]
// CHECK-NEXT:  onnx.Relu
// CHECK:       tensor.routed_matmul {{.*}} : f32[2*T, 8]
onnx.graph @the_kernel_is_taken_apart(%x: f32[T, 8], %scores: f32[T, 4]) {
  %w1 = onnx.Constant random(1) : f32[4, 16, 8]
  %w2 = onnx.Constant random(2) : f32[4, 8, 16]
  %y = onnx.custom "com.microsoft::MoE" %x, %scores, %w1, none, %w2 {k = 2} : f32[T, 8]
  onnx.return %y
}
