// RUN: opt-tool --split-input-file --verify-diagnostics --pass='stream-memory{phases=4 stages=2 weights=off-chip}' %s | filecheck %s

// One device loads while the other computes, and the sender copies what crosses.
// CHECK-LABEL: @devices_alternate
// CHECK:      memory.phase {device = 0, index = 0}
// CHECK-NEXT: %a = onnx.MatMul
// CHECK:      %w1 = memory.load
// CHECK-NEXT: %[[SENT:.*]] = memory.copy %a {device = 1}
// CHECK-NEXT: memory.phase {device = 1, index = 1}
// CHECK-NEXT: onnx.MatMul %[[SENT]], %w1
onnx.graph @devices_alternate(%x: f32[8, 8]) {
  %w0 = onnx.Constant random(0) : f32[8, 8]
  %w1 = onnx.Constant random(1) : f32[8, 8]
  %a = onnx.MatMul %x, %w0 : f32[8, 8]
  %b = onnx.MatMul %a, %w1 : f32[8, 8]
  onnx.return %b
}

// -----

// CHECK-LABEL: @a_copy_belongs_to_the_sender
// CHECK:      memory.phase {device = 0, index = 2}
// CHECK-NEXT: memory.copy %a
// CHECK-NEXT: memory.phase {device = 3, index = 3}
// CHECK-NEXT: onnx.Neg
onnx.graph @a_copy_belongs_to_the_sender(%x: f32[8]) {
  memory.phase {index = 0}
  %a = onnx.Relu %x : f32[8]
  memory.phase {index = 3, device = 3}
  %sent = memory.copy %a {device = 3} : f32[8]
  %b = onnx.Neg %sent : f32[8]
  onnx.return %b
}

// -----

// CHECK-LABEL: @a_copied_constant_stays_on_chip
// CHECK-NOT: memory.buffer
// CHECK:     onnx.return
onnx.graph @a_copied_constant_stays_on_chip(%x: f32[8, 8]) {
  %shape = onnx.Constant [4, 16] : i64[2]
  memory.phase {index = 0}
  %sent = memory.copy %shape {device = 1} : i64[2]
  %kept = memory.place %sent {location = "off-chip"} : i64[2]
  memory.phase {index = 3}
  %y = onnx.Reshape %x, %kept : f32[4, 16]
  onnx.return %y
}

// -----

onnx.graph @wrong_stage(%x: f32[8]) {
  memory.phase {index = 1, device = 0}
  %y = onnx.Relu %x : f32[8] // expected-error {{phase 1 and device 0 are on different stages}}
  onnx.return %y
}

// -----

onnx.graph @past_the_last_phase(%x: f32[8]) {
  memory.phase {index = 4}
  %y = onnx.Relu %x : f32[8] // expected-error {{it is in phase 4, but phases=4 ends at 3}}
  onnx.return %y
}
