// RUN: opt-tool --split-input-file --verify-diagnostics --pass='stream-memory{place="shard*=sharded"}' %s | filecheck %s

// CHECK-LABEL: @rule_1_an_op_that_stays_whole_reads_a_gather
// CHECK:      %new = onnx.Neg %shard : f32[4]
// CHECK:      %[[WHOLE:.*]] = memory.gather %new {over = "dp"} : f32[4, 4]
// CHECK-DAG:  %y = onnx.MatMul %x, %[[WHOLE]]
// CHECK-DAG:  %z = onnx.Softmax %[[WHOLE]]
onnx.graph @rule_1_an_op_that_stays_whole_reads_a_gather(%x: f32[4, 4]) attributes {mesh = {dp = 4}} {
  %shard = memory.variable {role = "optimizer"} : f32[4, 4]
  %new = onnx.Neg %shard : f32[4, 4]
  %y = onnx.MatMul %x, %new : f32[4, 4]
  %z = onnx.Softmax %new : f32[4, 4]
  %next = memory.update %shard, %new : f32[4, 4]
  onnx.return %y, %z
}

// -----

// CHECK-LABEL: @rule_2_an_all_reduce_is_scattered
// CHECK:      %[[FLAT:.*]] = onnx.Reshape %g : f32[15]
// CHECK-NEXT: %[[PADDED:.*]] = onnx.Pad %[[FLAT]], {{.*}} : f32[16]
// CHECK-NEXT: %[[PART:.*]] = collective.reduce_scatter %[[PADDED]] {axis = 0, over = "dp"} : f32[4]
// CHECK-NEXT: %new = onnx.Add %shard, %[[PART]] : f32[4]
// CHECK-NOT:  {{all_reduce|memory.gather}}
// CHECK:      onnx.return
onnx.graph @rule_2_an_all_reduce_is_scattered(%g: f32[5, 3]) attributes {mesh = {dp = 4}} {
  %shard = memory.variable {role = "optimizer"} : f32[5, 3]
  %sum = collective.all_reduce %g {over = "dp"} : f32[5, 3]
  %new = onnx.Add %shard, %sum : f32[5, 3]
  %next = memory.update %shard, %new : f32[5, 3]
  onnx.return %g
}

// -----

// CHECK-LABEL: @a_sum_that_is_needed_whole_is_sliced_instead
// CHECK:      %sum = collective.all_reduce %g {over = "dp"} : f32[5, 3]
// CHECK-NEXT: %[[PART:.*]] = memory.shard %sum
// CHECK-NEXT: %new = onnx.Add %shard, %[[PART]] : f32[4]
onnx.graph @a_sum_that_is_needed_whole_is_sliced_instead(%g: f32[5, 3]) attributes {mesh = {dp = 4}} {
  %shard = memory.variable {role = "optimizer"} : f32[5, 3]
  %sum = collective.all_reduce %g {over = "dp"} : f32[5, 3]
  %new = onnx.Add %shard, %sum : f32[5, 3]
  %next = memory.update %shard, %new : f32[5, 3]
  onnx.return %sum
}

// -----

// Two norms share one all-reduce, and neither counts padding.
// CHECK-LABEL: @rule_3_shards_flow_forward_and_a_norm_gains_an_all_reduce
// CHECK:      %scaled = onnx.Mul %shard, %factor : f32[4]
// CHECK:      %[[KEPT:.*]] = onnx.Slice %scaled, {{.*}} : f32[dp[4, 4, 4, 3]]
// CHECK-NEXT: onnx.ReduceSumSquare %[[KEPT]] {keepdims = 0} : f32[]
// CHECK-NEXT: onnx.ReduceSumSquare %shard2 {keepdims = 0} : f32[]
// CHECK-NEXT: %[[LOCAL:.*]] = onnx.Add
// CHECK-NEXT: %total = collective.all_reduce %[[LOCAL]] {over = "dp"} : f32[]
// CHECK-NEXT: %unit = onnx.Div %scaled, %total : f32[4]
onnx.graph @rule_3_shards_flow_forward_and_a_norm_gains_an_all_reduce(%factor: f32[]) attributes {mesh = {dp = 4}} {
  %shard = memory.variable {role = "optimizer"} : f32[5, 3]
  %shard2 = memory.variable {role = "optimizer"} : f32[8]
  %scaled = onnx.Mul %shard, %factor : f32[5, 3]
  %a = onnx.ReduceSumSquare %scaled {keepdims = 0} : f32[]
  %b = onnx.ReduceSumSquare %shard2 {keepdims = 0} : f32[]
  %total = onnx.Add %a, %b : f32[]
  %unit = onnx.Div %scaled, %total : f32[5, 3]
  %next = memory.update %shard, %unit : f32[5, 3]
  onnx.return %total
}

// -----

// The update's other operand is whole too, and that is no error.
// CHECK-LABEL: @rule_4_a_sharded_weight_is_gathered_updated_and_sliced
// CHECK:      %[[WHOLE:.*]] = memory.gather %shard
// CHECK-NEXT: %new = onnx.Sub %[[WHOLE]], %change : f32[5, 3]
// CHECK-NEXT: %[[PART:.*]] = memory.shard %new {over = "dp"} : f32[4]
// CHECK-NEXT: memory.update %shard, %[[PART]]
onnx.graph @rule_4_a_sharded_weight_is_gathered_updated_and_sliced(%change: f32[5, 3]) attributes {mesh = {dp = 4}} {
  %shard = memory.variable {role = "weight"} : f32[5, 3]
  %new = onnx.Sub %shard, %change : f32[5, 3]
  %next = memory.update %shard, %new : f32[5, 3]
  onnx.return %change
}

// -----

onnx.graph @rule_4_any_other_writer_of_a_shard_is_named(%g: f32[5, 3]) attributes {mesh = {dp = 4}} {
  %shard = memory.variable {role = "optimizer"} : f32[5, 3]
  %odd = onnx.Softmax %shard : f32[5, 3]
  // expected-error @+1 {{Add: it writes the shard of shard, but cannot be divided: Softmax odd is only available whole}}
  %new = onnx.Add %shard, %odd : f32[5, 3]
  %next = memory.update %shard, %new : f32[5, 3]
  onnx.return %g
}

// -----

onnx.graph @a_gradient_that_was_never_reduced_is_refused(%g: f32[5, 3])
    attributes {mesh = {dp = 2}, split = {g = {axis = 0, over = "dp", ranges = [[[0, 5]], [[5, 10]]]}}} {
  %shard = memory.variable {role = "weight"} : f32[5, 3]
  // expected-error @+1 {{with a value that differs between replicas}}
  %new = onnx.Sub %shard, %g : f32[5, 3]
  %next = memory.update %shard, %new : f32[5, 3]
  onnx.return %g as "y"
}

// -----

// CHECK-LABEL: @rule_5_shards_flow_backward_to_the_reduction
// CHECK:      %[[PART:.*]] = collective.reduce_scatter %g {axis = 0, over = "dp"} : f16[2]
// CHECK-NEXT: %wide = onnx.Cast %[[PART]] {to = f32} : f32[2]
// CHECK-NEXT: %square = onnx.Mul %wide, %wide : f32[2]
// CHECK-NEXT: %new = onnx.Add %shard, %square : f32[2]
onnx.graph @rule_5_shards_flow_backward_to_the_reduction(%g: f16[8]) attributes {mesh = {dp = 4}} {
  %shard = memory.variable {role = "optimizer"} : f32[8]
  %sum = collective.all_reduce %g {over = "dp"} : f16[8]
  %wide = onnx.Cast %sum {to = f32} : f32[8]
  %square = onnx.Mul %wide, %wide : f32[8]
  %new = onnx.Add %shard, %square : f32[8]
  %next = memory.update %shard, %new : f32[8]
  onnx.return %g
}

// -----

// CHECK-LABEL: @rule_6_a_whole_weight_is_sliced_updated_and_gathered
// CHECK:      %[[READ:.*]] = memory.shard %only_read
// CHECK-NEXT: %change = onnx.Mul %shard, %[[READ]] : f32[4]
// CHECK-NEXT: %[[PART:.*]] = memory.shard %w
// CHECK-NEXT: %new = onnx.Sub %[[PART]], %change : f32[4]
// CHECK-NEXT: %[[WHOLE:.*]] = memory.gather %new {over = "dp"} : f32[5, 3]
// CHECK-NEXT: memory.update %w, %[[WHOLE]] : f32[5, 3]
// CHECK-NOT:  memory.gather
// CHECK:      onnx.return
onnx.graph @rule_6_a_whole_weight_is_sliced_updated_and_gathered(%x: f32[]) attributes {mesh = {dp = 4}} {
  %w = memory.variable {role = "weight"} : f32[5, 3]
  %only_read = memory.variable {role = "weight"} : f32[5, 3]
  %shard = memory.variable {role = "optimizer"} : f32[5, 3]
  %change = onnx.Mul %shard, %only_read : f32[5, 3]
  %new = onnx.Sub %w, %change : f32[5, 3]
  %next = memory.update %w, %new : f32[5, 3]
  onnx.return %x
}
