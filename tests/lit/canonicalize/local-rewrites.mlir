// RUN: opt-tool --pass=canonicalize %s | filecheck %s

// CHECK-LABEL: @chains_become_one_op
// CHECK-NEXT:  %b = onnx.Transpose %x {perm = [2, 1, 0]}
// CHECK-NEXT:  %d = onnx.Reshape %b : f32[6*S]
// CHECK-NEXT:  onnx.return %d
onnx.graph @chains_become_one_op(%x: f32[S, 2, 3]) {
  %a = onnx.Transpose %x {perm = [1, 2, 0]} : f32[2, 3, S]
  %b = onnx.Transpose %a {perm = [1, 0, 2]} : f32[3, 2, S]
  %c = onnx.Flatten %b : f32[3, 2*S]
  %d = onnx.Reshape %c : f32[6*S]
  onnx.return %d
}

// CHECK-LABEL: @ops_that_do_nothing_go
// CHECK-NEXT:  onnx.return %x as "e"
onnx.graph @ops_that_do_nothing_go(%x: f16[S, 2]) {
  %one = onnx.Constant 1.0 : f32[]
  %a = onnx.Cast %x {to = f32} : f32[S, 2]
  %b = onnx.Mul %one, %a : f32[S, 2]
  %c = onnx.Dropout %b : f32[S, 2]
  %d = onnx.Expand %c : f32[S, 2]
  %e = onnx.Cast %d {to = f16} : f16[S, 2]
  onnx.return %e
}

// CHECK-LABEL: @only_a_weight_with_one_user_becomes_a_view
// CHECK-NEXT:  %tied = onnx.Constant random(2)
// CHECK-NEXT:  %own = onnx.Constant transpose(
// CHECK-NEXT:  %b = onnx.Transpose %tied
onnx.graph @only_a_weight_with_one_user_becomes_a_view() {
  %own = onnx.Constant random(1) : f32[64, 32]
  %tied = onnx.Constant random(2) : f32[64, 32]
  %a = onnx.Transpose %own : f32[32, 64]
  %b = onnx.Transpose %tied : f32[32, 64]
  onnx.return %a, %b, %tied
}
