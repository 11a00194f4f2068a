// RUN: opt-tool --pass=tp-shard --split-input-file %s | filecheck %s

// CHECK-LABEL: @a_heavy_matmul_with_no_partner_is_gathered
// CHECK:       %[[PART:.*]] = onnx.MatMul %x, %w : f32[B, 32]
// CHECK-NEXT:  collective.all_gather %[[PART]]
onnx.graph @a_heavy_matmul_with_no_partner_is_gathered(%x: f32[B, 64]) {
  %w = onnx.Constant random(1) : f32[64, 64]
  %h = onnx.MatMul %x, %w : f32[B, 64]
  %y = onnx.Softmax %h {axis = 1} : f32[B, 64]
  onnx.return %y
}

// -----

// CHECK-LABEL: @a_light_block_beside_a_heavy_one_stays_whole
// CHECK:       collective.all_reduce
// CHECK:       onnx.MatMul {{.*}} : f32[B, 4]
// CHECK-NOT:   collective.
onnx.graph @a_light_block_beside_a_heavy_one_stays_whole(%x: f32[B, 8]) {
  %up = onnx.Constant random(1) : f32[8, 4096]
  %down = onnx.Constant random(2) : f32[4096, 8]
  %in = onnx.Constant random(3) : f32[8, 4]
  %out = onnx.Constant random(4) : f32[4, 8]
  %h = onnx.MatMul %x, %up : f32[B, 4096]
  %a = onnx.Relu %h : f32[B, 4096]
  %m = onnx.MatMul %a, %down : f32[B, 8]
  %r = onnx.Add %m, %x : f32[B, 8]
  %n = onnx.MatMul %r, %in : f32[B, 4]
  %b = onnx.Relu %n : f32[B, 4]
  %o = onnx.MatMul %b, %out : f32[B, 8]
  %y = onnx.Add %o, %r : f32[B, 8]
  onnx.return %y
}

// -----

// CHECK-LABEL: @an_all_reduce_passes_a_cast_that_cannot_overflow
// CHECK:       onnx.ReduceSum
// CHECK-NEXT:  collective.all_reduce {{.*}} : f32[B, 1, 8]
onnx.graph @an_all_reduce_passes_a_cast_that_cannot_overflow(%x: f16[B, 4, 8]) {
  %up = onnx.Constant random(1) : f16[8, 64]
  %down = onnx.Constant random(2) : f16[64, 8]
  %one = onnx.Constant [1] : i64[1]
  %h = onnx.MatMul %x, %up : f16[B, 4, 64]
  %m = onnx.MatMul %h, %down : f16[B, 4, 8]
  %wide = onnx.Cast %m {to = f32} : f32[B, 4, 8]
  %y = onnx.ReduceSum %wide, %one : f32[B, 1, 8]
  onnx.return %y
}
