// RUN: not opt-tool --split-input-file %s 2>&1 | filecheck %s

// CHECK:      errors-have-a-caret.mlir:7:18: error: %z is not defined above
// CHECK-NEXT: %y = onnx.Relu %z : f32[4]
// CHECK-NEXT: ^
onnx.graph @first(%x: f32[4]) {
  %y = onnx.Relu %z : f32[4]
  onnx.return %y
}

// -----

// CHECK: onnx.graph @still_printed
onnx.graph @still_printed(%x: f32[4]) {
  onnx.return %x
}

// -----

// CHECK: errors-have-a-caret.mlir:22:3: error: Relu: the result is declared f32[5]
onnx.graph @third(%x: f32[4]) {
  %y = onnx.Relu %x : f32[5]
  onnx.return %y
}
