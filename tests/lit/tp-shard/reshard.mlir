// RUN: opt-tool --pass=shard-propagate,shard-collectives %s | filecheck %s

// CHECK-LABEL: @partial_to_a_part_of_a_symbolic_dim
// CHECK:      collective.reduce_scatter {{.*}} shard<tp, 0 = [2 zigzag] of S>
// CHECK-NEXT: onnx.Relu
onnx.graph @partial_to_a_part_of_a_symbolic_dim(%x: f32[S, 8]) attributes {mesh = {tp = 2}} {
  %a = collective.shard %x {over = "tp", axis = 1} : f32[S, 8]
  %w = onnx.Constant random(1) : f32[8, 8]
  %s = onnx.MatMul %a, %w : f32[S, 8]
  %b = collective.shard %s {over = "tp", sharding = shard<tp, 0 = [2 zigzag] of S>} : f32[S, 8]
  %y = onnx.Relu %b : f32[S, 8]
  onnx.return %y
}

// CHECK-LABEL: @other_parts_of_the_same_dim
// CHECK:      collective.all_to_all %n {concat_axis = 0, over = "tp", split_axis = 0}
// CHECK-NOT:  all_gather
onnx.graph @other_parts_of_the_same_dim(%x: f32[64, 8]) attributes {mesh = {tp = 2}} {
  %a = collective.shard %x {over = "tp", axis = 0} : f32[64, 8]
  %n = onnx.Neg %a : f32[64, 8]
  %y = collective.shard %n {over = "tp", sharding = shard<tp, 0 = [2 zigzag] of 64>} : f32[64, 8]
  onnx.return %y
}

// CHECK-LABEL: @one_whole_copy_serves_every_reader
// CHECK:      %[[WHOLE:.*]] = collective.all_gather %n
// CHECK-NOT:  all_to_all
// CHECK:      collective.slice %[[WHOLE]] {axis = 1
onnx.graph @one_whole_copy_serves_every_reader(%x: f32[8, 8]) attributes {mesh = {tp = 2}} {
  %a = collective.shard %x {over = "tp", axis = 0} : f32[8, 8]
  %n = onnx.Neg %a : f32[8, 8]
  %y = collective.shard %n {over = "tp", axis = 1} : f32[8, 8]
  onnx.return %y, %n
}

// CHECK-LABEL: @parts_become_terms_without_a_gather
// CHECK:      %[[TERM:.*]] = collective.to_partial %x
// CHECK-NEXT: collective.all_reduce %[[TERM]]
onnx.graph @parts_become_terms_without_a_gather(%x: f32[8] shard<tp, 0 = [0:1 | 1:2] of 2 x 4>)
    attributes {mesh = {tp = 2}} {
  %t = collective.shard %x {over = "tp", sharding = shard<tp, partial sum>} : f32[8] shard<tp, partial sum>
  %y = collective.shard %t {over = "tp"} : f32[8]
  onnx.return %y
}
