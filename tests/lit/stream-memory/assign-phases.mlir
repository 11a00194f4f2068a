// RUN: opt-tool --pass='assign-phases{phases=2}' %s | filecheck --check-prefixes=CHECK,KEPT %s
// RUN: opt-tool --pass='assign-phases{phases=2},recompute' %s | filecheck --check-prefixes=CHECK,AGAIN %s

// The backward op mirrors the phase whose result it reads. Nothing is loaded yet.
// CHECK-NOT:  memory.buffer
// CHECK:      memory.phase {index = 0}
// CHECK-NEXT: %inner = onnx.Exp %x
// CHECK-NEXT: %a = onnx.MatMul
// CHECK-NEXT: memory.phase {index = 1}
// CHECK-NEXT: %y = onnx.MatMul
// CHECK-NEXT: memory.phase {index = 2}
// CHECK-NEXT: memory.loss %y
// KEPT-NEXT:  onnx.Mul %y, %inner
// AGAIN-NEXT: %[[INNER:.*]] = onnx.Exp %x
// AGAIN-NEXT: onnx.Mul %y, %[[INNER]]
onnx.graph @mirrored(%x: f32[8, 8]) {
  %w0 = onnx.Constant random(0) : f32[8, 8]
  %w1 = onnx.Constant random(1) : f32[8, 8]
  %inner = onnx.Exp %x : f32[8, 8]
  %a = onnx.MatMul %inner, %w0 : f32[8, 8]
  %y = onnx.MatMul %a, %w1 : f32[8, 8]
  memory.loss %y
  %gradient = onnx.Mul %y, %inner : f32[8, 8]
  onnx.return %y, %gradient
}
