// RUN: opt-tool --lower %s | filecheck %s
// RUN: opt-tool --pass=lower-collectives %s | filecheck %s

// CHECK-LABEL: @all_reduce_needs_no_transpose
// CHECK-NEXT:  "trt::DistCollective" %x {collective_operation = "all_reduce", nb_rank = 2, reduce_op = "sum", root = -1}
// CHECK-NEXT:  onnx.return
onnx.graph @all_reduce_needs_no_transpose(%x: f32[B, 4]) attributes {mesh = {tp = 2}} {
  %y = collective.all_reduce %x {over = "tp"} : f32[B, 4]
  onnx.return %y
}

// CHECK-LABEL: @the_axis_moves_to_the_front
// CHECK-NEXT:  onnx.Transpose %x {perm = [2, 1, 0]} : f32[4, S, B]
// CHECK-NEXT:  {collective_operation = "all_gather", nb_rank = 2, reduce_op = "none", root = -1} : f32[8, S, B]
// CHECK-NEXT:  {perm = [2, 1, 0]} : f32[B, S, 8]
onnx.graph @the_axis_moves_to_the_front(%x: f32[B, S, 4]) attributes {mesh = {tp = 2}} {
  %y = collective.all_gather %x {over = "tp", axis = -1} : f32[B, S, 8]
  onnx.return %y
}

// CHECK-LABEL: @groups_follow_the_mesh
// CHECK-NEXT:  group_size = 2, groups = [tp[0, 1, 2], tp[3, 4, 5]], nb_rank = 2
onnx.graph @groups_follow_the_mesh(%x: f32[4]) attributes {mesh = {tp = 3, cp = 2}} {
  %y = collective.all_reduce %x {over = "cp"} : f32[4]
  onnx.return %y
}

// CHECK-LABEL: @slice_sends_nothing
// CHECK-NOT:   DistCollective
// CHECK:       onnx.Slice
onnx.graph @slice_sends_nothing(%x: f32[B, 4]) attributes {mesh = {tp = 2}} {
  %y = collective.slice %x {over = "tp", axis = 1} : f32[B, 2]
  onnx.return %y
}

// CHECK-LABEL: @annotations_and_lone_ranks_vanish
// CHECK-NEXT:  onnx.return %x
onnx.graph @annotations_and_lone_ranks_vanish(%x: f32[4]) attributes {mesh = {tp = 1}} {
  %y = collective.shard %x {over = "tp", axis = 0} : f32[4]
  %z = collective.all_reduce %y {over = "tp"} : f32[4]
  onnx.return %z
}
