// RUN: opt-tool --pass=pp-shard --split-input-file %s | filecheck %s

// The even place is inside the second block, where the hidden layer is live too.
// CHECK-LABEL: @only_the_residual_passes_stage0(%x: f32[B, 16])
// CHECK-SAME:  stage = {model = "only_the_residual_passes", over = "pp", index = 0, count = 2, inputs = ["x"], outputs = ["y"]}
// CHECK:       onnx.return %r1{{$}}
// CHECK-LABEL: @only_the_residual_passes_stage1(%r1: f32[B, 16])
// CHECK-SAME:  stage = {model = "only_the_residual_passes", over = "pp", index = 1, count = 2}
// CHECK:       onnx.return %y{{$}}
onnx.graph @only_the_residual_passes(%x: f32[B, 16]) {
  %u1 = onnx.Constant random(1) : f32[16, 64]
  %d1 = onnx.Constant random(2) : f32[64, 16]
  %u2 = onnx.Constant random(3) : f32[16, 64]
  %d2 = onnx.Constant random(4) : f32[64, 16]
  %head = onnx.Constant random(5) : f32[16, 96]
  %h1 = onnx.MatMul %x, %u1 : f32[B, 64]
  %o1 = onnx.MatMul %h1, %d1 : f32[B, 16]
  %r1 = onnx.Add %x, %o1 : f32[B, 16]
  %h2 = onnx.MatMul %r1, %u2 : f32[B, 64]
  %o2 = onnx.MatMul %h2, %d2 : f32[B, 16]
  %r2 = onnx.Add %r1, %o2 : f32[B, 16]
  %y = onnx.MatMul %r2, %head : f32[B, 96]
  onnx.return %y
}

// -----

// CHECK-LABEL: @a_narrow_end_does_not_outweigh_even_stages_stage1(%b: f32[B, 64])
onnx.graph @a_narrow_end_does_not_outweigh_even_stages(%x: f32[B, 64]) {
  %w1 = onnx.Constant random(1) : f32[64, 64]
  %w2 = onnx.Constant random(2) : f32[64, 64]
  %w3 = onnx.Constant random(3) : f32[64, 64]
  %w4 = onnx.Constant random(4) : f32[64, 2]
  %w5 = onnx.Constant random(5) : f32[2, 2]
  %a = onnx.MatMul %x, %w1 : f32[B, 64]
  %b = onnx.MatMul %a, %w2 : f32[B, 64]
  %c = onnx.MatMul %b, %w3 : f32[B, 64]
  %d = onnx.MatMul %c, %w4 : f32[B, 2]
  %y = onnx.MatMul %d, %w5 : f32[B, 2]
  onnx.return %y
}

// -----

// CHECK-LABEL: @a_tied_table_is_on_both_ends_stage0
// CHECK:       %table = onnx.Constant random(1)
// CHECK-LABEL: @a_tied_table_is_on_both_ends_stage1(%a: f32[B, 32])
// CHECK:       %table = onnx.Constant random(1)
// CHECK-NOT:   onnx.Gather
onnx.graph @a_tied_table_is_on_both_ends(%ids: i64[B]) {
  %table = onnx.Constant random(1) : f32[8, 32]
  %w1 = onnx.Constant random(2) : f32[32, 32]
  %w2 = onnx.Constant random(3) : f32[32, 32]
  %x = onnx.Gather %table, %ids : f32[B, 32]
  %a = onnx.MatMul %x, %w1 : f32[B, 32]
  %b = onnx.MatMul %a, %w2 : f32[B, 32]
  %y = onnx.Gemm %b, %table {transB = 1} : f32[B, 8]
  onnx.return %y
}

// -----

// CHECK-LABEL: @side_branches_go_with_their_layers_stage0
// CHECK:       %early = onnx.Neg %a
// CHECK-LABEL: @side_branches_go_with_their_layers_stage1(%memory: f32[B, 8], %b: f32[B, 8])
// CHECK:       %keys = onnx.MatMul %memory
onnx.graph @side_branches_go_with_their_layers(%x: f32[B, 8], %memory: f32[B, 8]) {
  %w1 = onnx.Constant random(1) : f32[8, 8]
  %w2 = onnx.Constant random(2) : f32[8, 8]
  %w3 = onnx.Constant random(3) : f32[8, 8]
  %w4 = onnx.Constant random(4) : f32[8, 8]
  %keys = onnx.MatMul %memory, %w4 : f32[B, 8]
  %a = onnx.MatMul %x, %w1 : f32[B, 8]
  %b = onnx.MatMul %a, %w2 : f32[B, 8]
  %c = onnx.Add %b, %keys : f32[B, 8]
  %y = onnx.MatMul %c, %w3 : f32[B, 8]
  %early = onnx.Neg %a : f32[B, 8]
  onnx.return %y, %early
}

// -----

// Stages would be more even with a cut in the second block, where 512 times the bytes are live.
// CHECK-LABEL: @a_huge_activation_does_not_pass_stage1(%r: f32[B, S, 2])
onnx.graph @a_huge_activation_does_not_pass(%x: f32[B, S, 2]) {
  %up1 = onnx.Constant random(1) : f32[2, 560]
  %down1 = onnx.Constant random(2) : f32[560, 2]
  %up2 = onnx.Constant random(3) : f32[2, 1024]
  %down2 = onnx.Constant random(4) : f32[1024, 4]
  %g = onnx.MatMul %x, %up1 : f32[B, S, 560]
  %r = onnx.MatMul %g, %down1 : f32[B, S, 2]
  %h = onnx.MatMul %r, %up2 : f32[B, S, 1024]
  %y = onnx.MatMul %h, %down2 : f32[B, S, 4]
  onnx.return %y
}
