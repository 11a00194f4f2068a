// RUN: opt-tool --no-locations --pass='stream-memory{weights=off-chip activations=off-chip trace}' %s 2> %t | filecheck %s
// RUN: filecheck --check-prefix=TRACE --input-file %t %s

// TRACE: w | [upload] _ | [main 0] LA | [main 1] _ | [main 2] A | [main 3] _ | [main 4] _ | [main 5] LA | [accumulate] _ | [download] _
// TRACE: early | [upload] _ | [main 0] PSA | [main 1] _ | [main 2] _ | [main 3] LA | [main 4] _ | [main 5] _ | [accumulate] _ | [download] _

// CHECK:      %w.buffer = memory.buffer {name = "w", value = random(f32, [8, 8], 1)} : remote<f32[8, 8]>
// CHECK-NEXT: memory.phase {index = -1}
// CHECK-NEXT: %[[ROOM:.*]] = memory.init
// CHECK-NEXT: %w = memory.load %w.buffer, %[[ROOM]]
// CHECK-NEXT: memory.phase {index = 0}
// CHECK:      %early.stored = memory.store %early.buffer, %early
// CHECK-NEXT: memory.phase {index = 2}
// CHECK-NEXT: onnx.MatMul %a, %w :
// CHECK-NEXT: %[[EARLY:.*]] = memory.load %early.stored, %early
// CHECK-NEXT: memory.phase {index = 3}
// CHECK-NEXT: onnx.Add %b, %[[EARLY]]
// CHECK-NEXT: memory.phase {index = 4}
// CHECK-NEXT: %[[AGAIN:.*]] = memory.load %w.buffer, %w
// CHECK-NEXT: memory.phase {index = 5}
// CHECK-NEXT: onnx.MatMul %c, %[[AGAIN]]
// CHECK-NEXT: onnx.return
onnx.graph @inference(%x: f32[B, 8]) {
  %w = onnx.Constant random(1) : f32[8, 8]
  memory.phase {index = 0}
  %early = onnx.Relu %x : f32[B, 8]
  %a = onnx.MatMul %x, %w : f32[B, 8]
  memory.phase {index = 2}
  %b = onnx.MatMul %a, %w : f32[B, 8]
  memory.phase {index = 3}
  %c = onnx.Add %b, %early : f32[B, 8]
  memory.phase {index = 5}
  %y = onnx.MatMul %c, %w : f32[B, 8]
  onnx.return %y
}
