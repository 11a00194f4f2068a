// RUN: opt-tool --pass=fuse-kernels --split-input-file %s | filecheck %s

// CHECK-LABEL: @rms_norm
// CHECK:       onnx.RMSNormalization %x, %w {epsilon = 1.0e-06} : f32[B, 8]
// CHECK-NEXT:  onnx.return
onnx.graph @rms_norm(%x: f32[B, 8], %w: f32[8]) {
  %last = onnx.Constant [1] : i64[1]
  %epsilon = onnx.Constant 1.0e-06 : f32[]
  %square = onnx.Mul %x, %x : f32[B, 8]
  %mean = onnx.ReduceMean %square, %last : f32[B, 1]
  %sum = onnx.Add %mean, %epsilon : f32[B, 1]
  %root = onnx.Sqrt %sum : f32[B, 1]
  %unit = onnx.Div %x, %root : f32[B, 8]
  %y = onnx.Mul %w, %unit : f32[B, 8]
  onnx.return %y
}

// -----

// CHECK-LABEL: @rms_norm_in_a_wider_type
// CHECK:       onnx.RMSNormalization %x, %w {epsilon = 0.25} : f16[B, 8]
// CHECK-NEXT:  onnx.return
onnx.graph @rms_norm_in_a_wider_type(%x: f16[B, 8], %w: f16[8]) {
  %last = onnx.Constant [-1] : i64[1]
  %two = onnx.Constant 2.0 : f32[]
  %epsilon = onnx.Constant 0.25 : f32[]
  %wide = onnx.Cast %x {to = f32} : f32[B, 8]
  %square = onnx.Pow %wide, %two : f32[B, 8]
  %mean = onnx.ReduceMean %square, %last : f32[B, 1]
  %sum = onnx.Add %mean, %epsilon : f32[B, 1]
  %root = onnx.Sqrt %sum : f32[B, 1]
  %inverse = onnx.Reciprocal %root : f32[B, 1]
  %unit = onnx.Mul %wide, %inverse : f32[B, 8]
  %narrow = onnx.Cast %unit {to = f16} : f16[B, 8]
  %y = onnx.Mul %w, %narrow : f16[B, 8]
  onnx.return %y
}

// -----

// CHECK-LABEL: @rotary_embedding
// CHECK:       %y = onnx.RotaryEmbedding %x, {{.*}} : f32[B, 3, S, 8]
onnx.graph @rotary_embedding(%x: f32[B, 3, S, 8], %angles: f32[1, 1, S, 4]) {
  %zero = onnx.Constant [0] : i64[1]
  %half = onnx.Constant [4] : i64[1]
  %end = onnx.Constant [99] : i64[1]
  %last = onnx.Constant [3] : i64[1]
  %both = onnx.Concat %angles, %angles {axis = 3} : f32[1, 1, S, 8]
  %cos = onnx.Cos %both : f32[1, 1, S, 8]
  %sin = onnx.Sin %both : f32[1, 1, S, 8]
  %low = onnx.Slice %x, %zero, %half, %last : f32[B, 3, S, 4]
  %high = onnx.Slice %x, %half, %end, %last : f32[B, 3, S, 4]
  %minus = onnx.Neg %high : f32[B, 3, S, 4]
  %turned = onnx.Concat %minus, %low {axis = 3} : f32[B, 3, S, 8]
  %a = onnx.Mul %x, %cos : f32[B, 3, S, 8]
  %b = onnx.Mul %turned, %sin : f32[B, 3, S, 8]
  %y = onnx.Add %a, %b : f32[B, 3, S, 8]
  onnx.return %y
}

// -----

// CHECK-LABEL: @tables_with_unequal_halves_are_no_rotation
// CHECK-NOT:   RotaryEmbedding
onnx.graph @tables_with_unequal_halves_are_no_rotation(%x: f32[B, 3, S, 8], %both: f32[1, 1, S, 8]) {
  %zero = onnx.Constant [0] : i64[1]
  %half = onnx.Constant [4] : i64[1]
  %end = onnx.Constant [99] : i64[1]
  %last = onnx.Constant [3] : i64[1]
  %cos = onnx.Cos %both : f32[1, 1, S, 8]
  %sin = onnx.Sin %both : f32[1, 1, S, 8]
  %low = onnx.Slice %x, %zero, %half, %last : f32[B, 3, S, 4]
  %high = onnx.Slice %x, %half, %end, %last : f32[B, 3, S, 4]
  %minus = onnx.Neg %high : f32[B, 3, S, 4]
  %turned = onnx.Concat %minus, %low {axis = 3} : f32[B, 3, S, 8]
  %a = onnx.Mul %x, %cos : f32[B, 3, S, 8]
  %b = onnx.Mul %turned, %sin : f32[B, 3, S, 8]
  %y = onnx.Add %a, %b : f32[B, 3, S, 8]
  onnx.return %y
}

// -----

// CHECK-LABEL: @projections_join_unless_a_weight_is_shared
// CHECK:       %[[ALL:.*]] = onnx.MatMul %x, %w.joined : f32[B, 12]
// CHECK-NEXT:  %q, %k = onnx.Split %[[ALL]] {axis = 1} : f32[B, 8], f32[B, 4]
// CHECK:       onnx.MatMul %x, %shared
onnx.graph @projections_join_unless_a_weight_is_shared(%x: f32[B, 8]) {
  %w.q = onnx.Constant random(1) : f32[8, 8]
  %w.k = onnx.Constant random(2) : f32[8, 4]
  %shared = onnx.Constant random(3) : f32[8, 8]
  %q = onnx.MatMul %x, %w.q : f32[B, 8]
  %k = onnx.MatMul %x, %w.k : f32[B, 4]
  %v = onnx.MatMul %x, %shared : f32[B, 8]
  %u = onnx.MatMul %q, %shared : f32[B, 8]
  onnx.return %k, %v, %u
}

// -----

// CHECK-LABEL: @a_tied_head_is_not_transposed
// CHECK-NOT:   onnx.Transpose
// CHECK:       onnx.Gemm {{.*}}, %table {transB = 1} : f32[B*S, 20]
onnx.graph @a_tied_head_is_not_transposed(%ids: i64[B, S]) {
  %table = onnx.Constant random(1) : f32[20, 8]
  %x = onnx.Gather %table, %ids : f32[B, S, 8]
  %head = onnx.Transpose %table {perm = [1, 0]} : f32[8, 20]
  %y = onnx.MatMul %x, %head : f32[B, S, 20]
  onnx.return %y
}

// -----

// CHECK-LABEL: @queries_take_the_scale
// CHECK:       %[[Q:.*]] = onnx.Mul %q
// CHECK-NEXT:  onnx.Attention %[[Q]], %k, %v, none, %pk, %pv {scale = 1.0}
onnx.graph @queries_take_the_scale(%q: f32[B, 4, S, 8], %k: f32[B, 2, S, 8], %v: f32[B, 2, S, 8],
                                   %pk: f32[B, 2, P, 8], %pv: f32[B, 2, P, 8]) {
  %keys = onnx.Concat %pk, %k {axis = 2} : f32[B, 2, P + S, 8]
  %values = onnx.Concat %pv, %v {axis = 2} : f32[B, 2, P + S, 8]
  %y = onnx.Attention %q, %keys, %values {scale = 0.3} : f32[B, 4, S, 8]
  onnx.return %y, %keys, %values
}

// -----

// CHECK-LABEL: @quantized_projections_are_joined
// CHECK:       quant.dequantize {{.*}} {axis = 1, block = 32} : f32[24, 64]
// CHECK-NOT:   quant.dequantize
// CHECK:       onnx.Split
onnx.graph @quantized_projections_are_joined (%x: f32[B, 64]) {
  %q1 = onnx.Constant random(1) : u4[16, 64]
  %s1 = onnx.Constant random(2) : f32[16, 2]
  %z1 = onnx.Constant random(3) : u4[16, 2]
  %w1 = quant.dequantize %q1, %s1, %z1 {axis = 1, block = 32} : f32[16, 64]
  %t1 = onnx.Transpose %w1 {perm = [1, 0]} : f32[64, 16]
  %y1 = onnx.MatMul %x, %t1 : f32[B, 16]
  %q2 = onnx.Constant random(4) : u4[8, 64]
  %s2 = onnx.Constant random(5) : f32[8, 2]
  %z2 = onnx.Constant random(6) : u4[8, 2]
  %w2 = quant.dequantize %q2, %s2, %z2 {axis = 1, block = 32} : f32[8, 64]
  %t2 = onnx.Transpose %w2 {perm = [1, 0]} : f32[64, 8]
  %y2 = onnx.MatMul %x, %t2 : f32[B, 8]
  onnx.return %y1, %y2
}
