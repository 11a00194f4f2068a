// RUN: opt-tool --pass=sink-split --split-input-file --verify %s | filecheck %s

// CHECK-LABEL: @a_tree_of_splits_is_one
// CHECK-NEXT:  %c, %d, %b = onnx.Split %x {axis = 1} : f32[2, 1], f32[2, 2], f32[2, 3]
// CHECK-NEXT:  onnx.return
onnx.graph @a_tree_of_splits_is_one(%x: f32[2, 6]) {
  %a, %b = onnx.Split %x {axis = 1} : f32[2, 3], f32[2, 3]
  %c, %d = onnx.Split %a {axis = -1} : f32[2, 1], f32[2, 2]
  onnx.return %b, %c, %d
}

// -----
// CHECK-LABEL: @a_tree_of_concats_is_one
// CHECK-NEXT:  %y = onnx.Concat %c, %a, %b {axis = 0}
// CHECK-NEXT:  onnx.return
onnx.graph @a_tree_of_concats_is_one(%a: f32[1], %b: f32[S], %c: f32[3]) {
  %inner = onnx.Concat %a, %b {axis = 0} : f32[S + 1]
  %y = onnx.Concat %c, %inner {axis = -1} : f32[S + 4]
  onnx.return %y
}

// -----
// CHECK-LABEL: @pieces_in_order_are_their_source
// CHECK-NEXT:  %y = onnx.Concat %z, %x {axis = 0}
// CHECK-NEXT:  onnx.return
onnx.graph @pieces_in_order_are_their_source(%x: f32[4], %z: f32[1]) {
  %a, %empty, %b = onnx.Split %x {axis = 0} : f32[1], f32[0], f32[3]
  %y = onnx.Concat %z, %a, %b {axis = 0} : f32[5]
  onnx.return %y
}

// -----
// CHECK-LABEL: @a_split_undoes_a_concat
// CHECK-NEXT:  %q = onnx.Concat %b, %c
// CHECK-NEXT:  %r, %s = onnx.Split %d
// CHECK-NEXT:  onnx.return %a as "p", %q, %r, %s
onnx.graph @a_split_undoes_a_concat(%a: f32[S], %b: f32[1], %c: f32[2], %d: f32[4]) {
  %all = onnx.Concat %a, %b, %c, %d {axis = 0} : f32[S + 7]
  %p, %q, %r, %s = onnx.Split %all {axis = 0} : f32[S], f32[3], f32[1], f32[3]
  onnx.return %p, %q, %r, %s
}

// -----
// CHECK-LABEL: @a_split_across_the_parts_stays
// CHECK-NEXT:  onnx.Concat
// CHECK-NEXT:  onnx.Split
onnx.graph @a_split_across_the_parts_stays(%a: f32[1], %b: f32[3]) {
  %all = onnx.Concat %a, %b {axis = 0} : f32[4]
  %p, %q = onnx.Split %all {axis = 0} : f32[3], f32[1]
  onnx.return %p, %q
}

// -----
// CHECK-LABEL: @sibling_slices_are_a_split
// CHECK-NEXT:  %a, %b = onnx.Split %x {axis = 0} : f32[1], f32[3]
// CHECK-NEXT:  onnx.return
onnx.graph @sibling_slices_are_a_split(%x: f32[4]) {
  %zero = onnx.Constant [0] : i64[1]
  %one = onnx.Constant [1] : i64[1]
  %end = onnx.Constant [1000] : i64[1]
  %b = onnx.Slice %x, %one, %end : f32[3]
  %a = onnx.Slice %x, %zero, %one : f32[1]
  onnx.return %a, %b
}
