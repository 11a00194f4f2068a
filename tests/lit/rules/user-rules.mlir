// RUN: opt-tool --rules %S/../../../examples/square.rules --verify %s | filecheck %s
// RUN: opt-tool --rules %S/../../../examples/square.rules --explain-rule square_by_multiplying %s 2>&1 \
// RUN:   | filecheck %s --check-prefix=WHY

// CHECK: %square = onnx.Mul %x, %x
// CHECK: %cube = onnx.Pow
// WHY:   square.rules:5:14: remark: square_by_multiplying did not fire at cube: found 3.0 where 2 is needed
onnx.graph @main(%x: f32[4]) {
  %two = onnx.Constant 2.0 : f32[]
  %three = onnx.Constant 3.0 : f32[]
  %square = onnx.Pow %x, %two : f32[4]
  %cube = onnx.Pow %x, %three : f32[4]
  onnx.return %square, %cube
}
