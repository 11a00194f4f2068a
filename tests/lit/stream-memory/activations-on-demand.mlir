// RUN: opt-tool --no-locations --pass='stream-memory{phases=9 weights=off-chip activations=off-chip,on-demand trace}' %s 2> %t | grep -E 'memory.(phase|load|store)' | filecheck %s
// RUN: filecheck --check-prefix=TRACE --input-file %t %s

// Layer 0's result is offloaded and comes back in the phase that reads it. Layer 3's never moves.
// TRACE: a0 | [upload] _ | [main 0] PA | [main 1] _ | [main 2] SA | [main 3] _ | [main 4] _ | [main 5] _ | [main 6] _ | [main 7] _ | [main 8] _ | [main 9] _ | [main 10] _ | [main 11] _ | [main 12] _ | [main 13] _ | [main 14] LA | [main 15] _ | [main 16] A | [accumulate] _ | [download] _
// TRACE: a3 | [upload] _ | [main 0] _ | [main 1] _ | [main 2] _ | [main 3] _ | [main 4] _ | [main 5] _ | [main 6] PA | [main 7] _ | [main 8] A | [main 9] _ | [main 10] A | [main 11] _ | [main 12] _ | [main 13] _ | [main 14] _ | [main 15] _ | [main 16] _ | [accumulate] _ | [download] _

// CHECK:      memory.phase {index = -1}
// CHECK-NEXT:   memory.load %W0.
// CHECK-NEXT: memory.phase {index = 0}
// CHECK-NEXT: memory.phase {index = 1}
// CHECK-NEXT:   memory.load %W1.
// CHECK-NEXT: memory.phase {index = 2}
// CHECK-NEXT:   memory.store %a0.
// CHECK-NEXT: memory.phase {index = 3}
// CHECK-NEXT:   memory.load %W2.
// CHECK-NEXT: memory.phase {index = 4}
// CHECK-NEXT:   memory.store %a1.
// CHECK-NEXT: memory.phase {index = 5}
// CHECK-NEXT:   memory.load %W3.
// CHECK-NEXT: memory.phase {index = 6}
// CHECK-NEXT:   memory.store %a2.
// CHECK-NEXT: memory.phase {index = 7}
// CHECK-NEXT:   memory.load %W4.
// CHECK-NEXT: memory.phase {index = 8}
// CHECK-NEXT:   memory.store %W4.
// CHECK-NEXT: memory.phase {index = 9}
// CHECK-NEXT:   memory.load %W3.
// CHECK-NEXT: memory.phase {index = 10}
// CHECK-NEXT:   memory.load %a2.
// CHECK-NEXT:   memory.store %W3.
// CHECK-NEXT: memory.phase {index = 11}
// CHECK-NEXT:   memory.load %W2.
// CHECK-NEXT: memory.phase {index = 12}
// CHECK-NEXT:   memory.load %a1.
// CHECK-NEXT:   memory.store %W2.
// CHECK-NEXT: memory.phase {index = 13}
// CHECK-NEXT:   memory.load %W1.
// CHECK-NEXT: memory.phase {index = 14}
// CHECK-NEXT:   memory.load %a0.
// CHECK-NEXT:   memory.store %W1.
// CHECK-NEXT: memory.phase {index = 15}
// CHECK-NEXT:   memory.load %W0.
// CHECK-NEXT: memory.phase {index = 16}
// CHECK-NEXT:   memory.store %W0.
onnx.graph @every_other_phase(%x: f32[8, 8]) {
  %W0 = memory.variable {value = random(f32, [8, 8], 0)} : f32[8, 8]
  %W1 = memory.variable {value = random(f32, [8, 8], 1)} : f32[8, 8]
  %W2 = memory.variable {value = random(f32, [8, 8], 2)} : f32[8, 8]
  %W3 = memory.variable {value = random(f32, [8, 8], 3)} : f32[8, 8]
  %W4 = memory.variable {value = random(f32, [8, 8], 4)} : f32[8, 8]
  memory.phase {index = 0}
  %m0 = onnx.MatMul %x, %W0 : f32[8, 8]
  %a0 = onnx.Exp %m0 : f32[8, 8]
  memory.phase {index = 2}
  %m1 = onnx.MatMul %a0, %W1 : f32[8, 8]
  %a1 = onnx.Exp %m1 : f32[8, 8]
  memory.phase {index = 4}
  %m2 = onnx.MatMul %a1, %W2 : f32[8, 8]
  %a2 = onnx.Exp %m2 : f32[8, 8]
  memory.phase {index = 6}
  %m3 = onnx.MatMul %a2, %W3 : f32[8, 8]
  %a3 = onnx.Exp %m3 : f32[8, 8]
  memory.phase {index = 8}
  %m4 = onnx.MatMul %a3, %W4 : f32[8, 8]
  %a4 = onnx.Exp %m4 : f32[8, 8]
  memory.loss %a4
  memory.phase {index = 8}
  %e4 = onnx.Mul %a4, %a4 : f32[8, 8]
  %g4 = onnx.Gemm %a3, %e4 {transA = 1} : f32[8, 8]
  %d3 = onnx.Gemm %e4, %W4 {transB = 1} : f32[8, 8]
  %n4 = onnx.Sub %W4, %g4 : f32[8, 8]
  %U4 = memory.update %W4, %n4 : f32[8, 8]
  memory.phase {index = 10}
  %e3 = onnx.Mul %d3, %a3 : f32[8, 8]
  %g3 = onnx.Gemm %a2, %e3 {transA = 1} : f32[8, 8]
  %d2 = onnx.Gemm %e3, %W3 {transB = 1} : f32[8, 8]
  %n3 = onnx.Sub %W3, %g3 : f32[8, 8]
  %U3 = memory.update %W3, %n3 : f32[8, 8]
  memory.phase {index = 12}
  %e2 = onnx.Mul %d2, %a2 : f32[8, 8]
  %g2 = onnx.Gemm %a1, %e2 {transA = 1} : f32[8, 8]
  %d1 = onnx.Gemm %e2, %W2 {transB = 1} : f32[8, 8]
  %n2 = onnx.Sub %W2, %g2 : f32[8, 8]
  %U2 = memory.update %W2, %n2 : f32[8, 8]
  memory.phase {index = 14}
  %e1 = onnx.Mul %d1, %a1 : f32[8, 8]
  %g1 = onnx.Gemm %a0, %e1 {transA = 1} : f32[8, 8]
  %d0 = onnx.Gemm %e1, %W1 {transB = 1} : f32[8, 8]
  %n1 = onnx.Sub %W1, %g1 : f32[8, 8]
  %U1 = memory.update %W1, %n1 : f32[8, 8]
  memory.phase {index = 16}
  %e0 = onnx.Mul %d0, %a0 : f32[8, 8]
  %g0 = onnx.Gemm %x, %e0 {transA = 1} : f32[8, 8]
  %n0 = onnx.Sub %W0, %g0 : f32[8, 8]
  %U0 = memory.update %W0, %n0 : f32[8, 8]
  onnx.return %a4
}
