// RUN: opt-tool --split-input-file --pass=tp-shard --ranks 2 %s | filecheck %s

// CHECK-LABEL: @convolutions_pair_in_whole_groups_and_the_shortcut_joins
// CHECK:       onnx.Conv {{.*}} : f32[B, tp[8, 4], H, W]
// CHECK:       onnx.GroupNormalization {{.*}}num_groups = tp[2, 1]
// CHECK:       collective.all_reduce
// CHECK-NOT:   collective.all_
onnx.graph @convolutions_pair_in_whole_groups_and_the_shortcut_joins(%x: f32[B, 8, H, W]) {
  %first = onnx.Constant random(1) : f32[12, 8, 3, 3]
  %second = onnx.Constant random(2) : f32[12, 12, 3, 3]
  %short = onnx.Constant random(3) : f32[12, 8, 1, 1]
  %scale = onnx.Constant random(4) : f32[12]
  %shift = onnx.Constant random(5) : f32[12]
  %bias = onnx.Constant random(6) : f32[12]
  %a = onnx.Conv %x, %first {pads = [1, 1, 1, 1]} : f32[B, 12, H, W]
  %n = onnx.GroupNormalization %a, %scale, %shift {num_groups = 3} : f32[B, 12, H, W]
  %b = onnx.Conv %n, %second, %bias {pads = [1, 1, 1, 1]} : f32[B, 12, H, W]
  %c = onnx.Conv %x, %short : f32[B, 12, H, W]
  %y = onnx.Add %c, %b : f32[B, 12, H, W]
  onnx.return %y
}

// -----

// CHECK-LABEL: @both_streams_of_a_joint_block_are_row_parallel
// CHECK:       onnx.Concat {{.*}} : f32[S + T, 8]
// CHECK-NOT:   collective.all_gather
// CHECK-COUNT-2: collective.all_reduce
onnx.graph @both_streams_of_a_joint_block_are_row_parallel(%s: f32[S, 4], %t: f32[T, 4]) {
  %s_in = onnx.Constant random(1) : f32[4, 16]
  %t_in = onnx.Constant random(2) : f32[4, 16]
  %s_out = onnx.Constant random(3) : f32[16, 4]
  %t_out = onnx.Constant random(4) : f32[16, 4]
  %a = onnx.MatMul %s, %s_in : f32[S, 16]
  %b = onnx.MatMul %t, %t_in : f32[T, 16]
  %joint = onnx.Concat %a, %b {axis = 0} : f32[S + T, 16]
  %mixed = onnx.Softmax %joint {axis = 0} : f32[S + T, 16]
  %c, %d = onnx.Split %mixed {axis = 0} : f32[S, 16], f32[T, 16]
  %y = onnx.MatMul %c, %s_out : f32[S, 4]
  %z = onnx.MatMul %d, %t_out : f32[T, 4]
  onnx.return %y, %z
}

// -----

// CHECK-LABEL: @a_large_table_of_positions_is_gathered_once_sliced
// CHECK:       onnx.Slice {{.*}} : f32[min(65536, S), 512]
// CHECK:       collective.all_gather
onnx.graph @a_large_table_of_positions_is_gathered_once_sliced(%x: f32[S]) {
  %table = onnx.Constant random(1) : f32[65536, 1024]
  %start = onnx.Constant [0] : i64[1]
  %end = onnx.Shape %x : i64[1]
  %y = onnx.Slice %table, %start, %end : f32[min(65536, S), 1024]
  onnx.return %y
}
