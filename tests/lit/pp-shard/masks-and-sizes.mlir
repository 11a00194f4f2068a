// RUN: opt-tool --pass=pp-shard --split-input-file %s | filecheck %s

// CHECK-LABEL: @rotary_tables_are_recomputed_stage0(%x: f32[S, 32], %positions: f32[S, 1])
// CHECK:       %cos = onnx.Cos
// CHECK-LABEL: @rotary_tables_are_recomputed_stage1(%positions: f32[S, 1], %b: f32[S, 32])
// CHECK:       %cos = onnx.Cos
onnx.graph @rotary_tables_are_recomputed(%x: f32[S, 32], %positions: f32[S, 1]) {
  %frequencies = onnx.Constant random(3) : f32[1, 32]
  %w1 = onnx.Constant random(1) : f32[32, 32]
  %w2 = onnx.Constant random(2) : f32[32, 32]
  %angles = onnx.MatMul %positions, %frequencies : f32[S, 32]
  %cos = onnx.Cos %angles : f32[S, 32]
  %a = onnx.MatMul %x, %w1 : f32[S, 32]
  %b = onnx.Mul %a, %cos : f32[S, 32]
  %c = onnx.MatMul %b, %w2 : f32[S, 32]
  %y = onnx.Mul %c, %cos : f32[S, 32]
  onnx.return %y
}

// -----

// CHECK-LABEL: @the_past_length_passes_without_the_cache_stage0
// CHECK:       onnx.ConstantOfShape : f32[0, P]
// CHECK-LABEL: @the_past_length_passes_without_the_cache_stage1(%a: f32[S, 8], %size_of_P: f32[0, P])
// CHECK:       onnx.dims {values = [P]}
onnx.graph @the_past_length_passes_without_the_cache(%x: f32[S, 8], %past: f32[P, 8]) {
  %w1 = onnx.Constant random(1) : f32[8, 8]
  %w2 = onnx.Constant random(2) : f32[8, 8]
  %length = onnx.dims {values = [P]} : i64[1]
  %shift = onnx.Cast %length {to = f32} : f32[1]
  %a = onnx.MatMul %x, %w1 : f32[S, 8]
  %present = onnx.Concat %past, %a {axis = 0} : f32[P + S, 8]
  %b = onnx.MatMul %a, %w2 : f32[S, 8]
  %y = onnx.Add %b, %shift : f32[S, 8]
  onnx.return %y, %present
}
