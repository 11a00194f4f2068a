// RUN: opt-tool --no-locations --pass='stream-memory{phases=3 weights=off-chip trace}' %s 2> %t | filecheck %s
// RUN: filecheck --check-prefix=TRACE --input-file %t %s

// TRACE: w | [upload] _ | [main 0] LA | [main 1] _ | [main 2] _ | [main 3] _ | [main 4] LA | [accumulate] LSA | [download] _

// Main leaves the weight as it was, so only the accumulate context stores it.
// CHECK-NOT:  memory.store
// CHECK:      memory.context {name = "accumulate"}
// CHECK-NEXT: %[[W:.*]] = memory.load %w.buffer
// CHECK-NEXT: onnx.Sub %[[W]], %sum1
// CHECK-NEXT: %w1 = memory.update %[[W]]
// CHECK-NEXT: memory.store %w.buffer, %w1
onnx.graph @accumulated(%x: f32[8, 8]) attributes {accumulation = 4} {
  %w = memory.variable {value = random(f32, [8, 8], 1)} : f32[8, 8]
  %sum = memory.variable {role = "accumulator"} : f32[8, 8]
  memory.phase {index = 0}
  %y = onnx.MatMul %x, %w : f32[8, 8]
  memory.loss %y
  memory.phase {index = 4}
  %gradient = onnx.Gemm %y, %w {transB = 1} : f32[8, 8]
  %more = onnx.Add %sum, %gradient : f32[8, 8]
  %sum1 = memory.update %sum, %more : f32[8, 8]
  memory.context {name = "accumulate"}
  %new = onnx.Sub %w, %sum1 : f32[8, 8]
  %w1 = memory.update %w, %new : f32[8, 8]
  onnx.return %y
}
