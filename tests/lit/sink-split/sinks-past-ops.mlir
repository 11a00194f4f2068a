// RUN: opt-tool --pass=sink-split --split-input-file --verify --verify-diagnostics %s | filecheck %s

// CHECK-LABEL: @cast_and_all_reduce
// CHECK-NEXT:  %[[SUM:.*]] = collective.all_reduce %x
// CHECK-NEXT:  %[[WIDE:.*]] = onnx.Cast %[[SUM]]
// CHECK-NEXT:  %e, %f = onnx.Split %[[WIDE]]
onnx.graph @cast_and_all_reduce(%x: f32[4]) attributes {mesh = {tp = 2}} {
  %a, %b = onnx.Split %x {axis = 0} : f32[1], f32[3]
  %c = collective.all_reduce %a {over = "tp"} : f32[1]
  %d = collective.all_reduce %b {over = "tp"} : f32[3]
  %e = onnx.Cast %c {to = f64} : f64[1]
  %f = onnx.Cast %d {to = f64} : f64[3]
  onnx.return %e, %f
}

// -----
// CHECK-LABEL: @two_splits_and_a_softmax_across
// CHECK-NEXT:  %[[PRODUCT:.*]] = onnx.Mul
// CHECK-NEXT:  %[[SOFT:.*]] = onnx.Softmax %[[PRODUCT]]
// CHECK-NEXT:  onnx.Split %[[SOFT]] {axis = 0}
// CHECK-NEXT:  onnx.return
onnx.graph @two_splits_and_a_softmax_across(%x: f32[4, N], %z: f32[4, 1]) {
  %a, %b = onnx.Split %x {axis = 0} : f32[1, N], f32[3, N]
  %c, %d = onnx.Split %z {axis = 0} : f32[1, 1], f32[3, 1]
  %e = onnx.Mul %a, %c : f32[1, N]
  %f = onnx.Mul %d, %b : f32[3, N]
  %g = onnx.Softmax %e {axis = 1} : f32[1, N]
  %h = onnx.Softmax %f : f32[3, N]
  onnx.return %g, %h
}

// -----
// CHECK-LABEL: @a_softmax_along_the_split_stays
// CHECK-COUNT-2: onnx.Softmax
onnx.graph @a_softmax_along_the_split_stays(%x: f32[4]) {
  // expected-remark @+1 {{the split stays: Softmax needs the whole of axis 0}}
  %a, %b = onnx.Split %x {axis = 0} : f32[2], f32[2]
  %c = onnx.Softmax %a : f32[2]
  %d = onnx.Softmax %b : f32[2]
  onnx.return %c, %d
}

// -----
// CHECK-LABEL: @a_split_on_an_earlier_axis
// CHECK-NEXT:  %[[GATE:.*]], %[[UP:.*]] = onnx.Split %x {axis = 0} : f32[1, 4], f32[1, 4]
// CHECK-NEXT:  %[[Y:.*]] = onnx.SwiGLU %[[GATE]], %[[UP]]
// CHECK-NEXT:  onnx.return %[[Y]]
onnx.graph @a_split_on_an_earlier_axis(%x: f32[2, 4]) {
  %a, %b = onnx.Split %x {axis = 1} : f32[2, 1], f32[2, 3]
  %ga, %ua = onnx.Split %a {axis = 0} : f32[1, 1], f32[1, 1]
  %gb, %ub = onnx.Split %b {axis = 0} : f32[1, 3], f32[1, 3]
  %c = onnx.SwiGLU %ga, %ua {alpha = 1.5} : f32[1, 1]
  %d = onnx.SwiGLU %gb, %ub {alpha = 1.5} : f32[1, 3]
  %y = onnx.Concat %c, %d {axis = 1} : f32[1, 4]
  onnx.return %y
}
