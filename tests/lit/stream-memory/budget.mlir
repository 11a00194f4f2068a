// RUN: opt-tool --split-input-file --pass='stream-memory{budget=3MiB shapes=B:1}' %s 2> %t | filecheck %s
// RUN: filecheck --check-prefix=REPORT --input-file %t %s
// RUN: not opt-tool --split-input-file --pass='stream-memory{budget=1MiB shapes=B:1024}' %s 2>&1 | filecheck --check-prefix=REFUSED %s

// Each load starts a phase before its reader, and the third MiB has no room beside activations.
// REPORT:      peak 2.01 MiB of 3 MiB
// REPORT-NEXT: weights: 4 MiB, of which 0 B stay resident
// REPORT-NEXT: moved per step: 4 MiB (lower bound 1 MiB)
// REFUSED: error: budget 1 MiB is too small: {{.*}} at once at B=1024; use budget={{[0-9.]+}}MiB or more
// CHECK-LABEL: @prefetched
// CHECK:      memory.phase {index = 0}
// CHECK-NEXT: %w0 = memory.load
// CHECK-NEXT: %w1 = memory.load
// CHECK-NEXT: onnx.MatMul %x, %w0
// CHECK-NEXT: memory.phase {index = 1}
// CHECK-NEXT: %w2 = memory.load
// CHECK-NEXT: onnx.MatMul %a, %w1
onnx.graph @prefetched(%x: f32[B, 512]) {
  %w0 = onnx.Constant random(0) : f32[512, 512]
  %w1 = onnx.Constant random(1) : f32[512, 512]
  %w2 = onnx.Constant random(2) : f32[512, 512]
  %w3 = onnx.Constant random(3) : f32[512, 512]
  %a = onnx.MatMul %x, %w0 : f32[B, 512]
  %b = onnx.MatMul %a, %w1 : f32[B, 512]
  %c = onnx.MatMul %b, %w2 : f32[B, 512]
  %y = onnx.MatMul %c, %w3 : f32[B, 512]
  onnx.return %y
}

// -----

// The table is cut by rows once, for the lookup and for the transposed product alike.
// REPORT: weights: 4 MiB,
// CHECK-LABEL: @tied_table
// CHECK-COUNT-8: memory.buffer {name = "table[{{[0-9:]+}}]", value = take(random(f32, [8192, 128], 1), 0,
// CHECK-NOT:     memory.buffer
// CHECK-COUNT-8: onnx.Gather
// CHECK-COUNT-8: onnx.Transpose {{.*}} : f32[128, 1024]
// CHECK:         onnx.Concat
onnx.graph @tied_table(%ids: i64[B]) {
  %table = onnx.Constant random(1) : f32[8192, 128]
  %rows = onnx.Gather %table, %ids : f32[B, 128]
  %turned = onnx.Transpose %table {perm = [1, 0]} : f32[128, 8192]
  %logits = onnx.MatMul %rows, %turned : f32[B, 8192]
  onnx.return %logits
}

// -----

// CHECK-LABEL: @all_fits
// CHECK:      memory.context {name = "upload"}
// CHECK-NEXT: %w = memory.load
// CHECK-NEXT: memory.phase {index = 0}
// CHECK-NEXT: onnx.MatMul
// CHECK-NEXT: onnx.return
onnx.graph @all_fits(%x: f32[B, 512]) {
  %w = onnx.Constant random(0) : f32[512, 1024]
  %y = onnx.MatMul %x, %w : f32[B, 1024]
  onnx.return %y
}
