// RUN: opt-tool --pass='stream-memory{phases=2 recompute}' %s | filecheck %s

// What crosses a forward phase is kept, and the rest is computed again.
// CHECK:      memory.phase {index = 2}
// CHECK-NEXT: %[[INNER:.*]] = onnx.Exp %x
// CHECK-NEXT: onnx.Sum %y, %[[INNER]], %kept, %crossing
onnx.graph @recomputed(%x: f32[8]) {
  memory.phase {index = 0}
  %inner = onnx.Exp %x : f32[8]
  %kept = onnx.Sin %inner : f32[8]
  %0 = memory.place %kept {recompute = false} : f32[8]
  %crossing = onnx.Cos %0 : f32[8]
  memory.phase {index = 1}
  %y = onnx.Neg %crossing : f32[8]
  memory.loss %y
  memory.phase {index = 2}
  %gradient = onnx.Sum %y, %inner, %0, %crossing : f32[8]
  onnx.return %y, %gradient
}
