// RUN: opt-tool --no-locations --pass='stream-memory{phases=5 weights=off-chip trace}' %s 2> %t | grep -E 'memory.(phase|load|store)' | filecheck %s
// RUN: filecheck --check-prefix=TRACE --input-file %t %s

// Wi is read in phase i and updated in 8 - i. W3 and W4 stay on the device in between.
// TRACE: W0 | [upload] _ | [main 0] LA | [main 1] _ | [main 2] _ | [main 3] _ | [main 4] _ | [main 5] _ | [main 6] _ | [main 7] _ | [main 8] LSA | [accumulate] _ | [download] _
// TRACE: W1 | [upload] _ | [main 0] _ | [main 1] LA | [main 2] _ | [main 3] _ | [main 4] _ | [main 5] _ | [main 6] _ | [main 7] LSA | [main 8] _ | [accumulate] _ | [download] _
// TRACE: W2 | [upload] _ | [main 0] _ | [main 1] _ | [main 2] LA | [main 3] _ | [main 4] _ | [main 5] _ | [main 6] LSA | [main 7] _ | [main 8] _ | [accumulate] _ | [download] _
// TRACE: W3 | [upload] _ | [main 0] _ | [main 1] _ | [main 2] _ | [main 3] LA | [main 4] _ | [main 5] SA | [main 6] _ | [main 7] _ | [main 8] _ | [accumulate] _ | [download] _
// TRACE: W4 | [upload] _ | [main 0] _ | [main 1] _ | [main 2] _ | [main 3] _ | [main 4] LSA | [main 5] _ | [main 6] _ | [main 7] _ | [main 8] _ | [accumulate] _ | [download] _

// CHECK:      memory.phase {index = -1}
// CHECK-NEXT:   memory.load %W0.
// CHECK-NEXT: memory.phase {index = 0}
// CHECK-NEXT:   memory.load %W1.
// CHECK-NEXT: memory.phase {index = 1}
// CHECK-NEXT:   memory.load %W2.
// CHECK-NEXT: memory.phase {index = 2}
// CHECK-NEXT:   memory.load %W3.
// CHECK-NEXT: memory.phase {index = 3}
// CHECK-NEXT:   memory.load %W4.
// CHECK-NEXT: memory.phase {index = 4}
// CHECK-NEXT:   memory.store %W4.
// CHECK-NEXT: memory.phase {index = 5}
// CHECK-NEXT:   memory.load %W2.
// CHECK-NEXT:   memory.store %W3.
// CHECK-NEXT: memory.phase {index = 6}
// CHECK-NEXT:   memory.load %W1.
// CHECK-NEXT:   memory.store %W2.
// CHECK-NEXT: memory.phase {index = 7}
// CHECK-NEXT:   memory.load %W0.
// CHECK-NEXT:   memory.store %W1.
// CHECK-NEXT: memory.phase {index = 8}
// CHECK-NEXT:   memory.store %W0.
onnx.graph @five_layers(%h0: f32[8, 8]) {
  %W0 = memory.variable {value = random(f32, [8, 8], 0)} : f32[8, 8]
  %W1 = memory.variable {value = random(f32, [8, 8], 1)} : f32[8, 8]
  %W2 = memory.variable {value = random(f32, [8, 8], 2)} : f32[8, 8]
  %W3 = memory.variable {value = random(f32, [8, 8], 3)} : f32[8, 8]
  %W4 = memory.variable {value = random(f32, [8, 8], 4)} : f32[8, 8]
  %h1 = onnx.MatMul %h0, %W0 : f32[8, 8]
  %h2 = onnx.MatMul %h1, %W1 : f32[8, 8]
  %h3 = onnx.MatMul %h2, %W2 : f32[8, 8]
  %h4 = onnx.MatMul %h3, %W3 : f32[8, 8]
  %h5 = onnx.MatMul %h4, %W4 : f32[8, 8]
  memory.loss %h5
  %g4 = onnx.Gemm %h4, %h5 {transA = 1} : f32[8, 8]
  %d4 = onnx.Gemm %h5, %W4 {transB = 1} : f32[8, 8]
  %n4 = onnx.Sub %W4, %g4 : f32[8, 8]
  %U4 = memory.update %W4, %n4 : f32[8, 8]
  %g3 = onnx.Gemm %h3, %d4 {transA = 1} : f32[8, 8]
  %d3 = onnx.Gemm %d4, %W3 {transB = 1} : f32[8, 8]
  %n3 = onnx.Sub %W3, %g3 : f32[8, 8]
  %U3 = memory.update %W3, %n3 : f32[8, 8]
  %g2 = onnx.Gemm %h2, %d3 {transA = 1} : f32[8, 8]
  %d2 = onnx.Gemm %d3, %W2 {transB = 1} : f32[8, 8]
  %n2 = onnx.Sub %W2, %g2 : f32[8, 8]
  %U2 = memory.update %W2, %n2 : f32[8, 8]
  %g1 = onnx.Gemm %h1, %d2 {transA = 1} : f32[8, 8]
  %d1 = onnx.Gemm %d2, %W1 {transB = 1} : f32[8, 8]
  %n1 = onnx.Sub %W1, %g1 : f32[8, 8]
  %U1 = memory.update %W1, %n1 : f32[8, 8]
  %g0 = onnx.Gemm %h0, %d1 {transA = 1} : f32[8, 8]
  %n0 = onnx.Sub %W0, %g0 : f32[8, 8]
  %U0 = memory.update %W0, %n0 : f32[8, 8]
  onnx.return %h5
}
