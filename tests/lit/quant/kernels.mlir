// RUN: opt-tool --lower %s | filecheck %s

// CHECK-LABEL: @int4_computes_in_floats
// CHECK:       "com.microsoft::MatMulNBits" %x, {{.*}} {K = 64, N = 8, accuracy_level = 0, bits = 4, block_size = 32}
// CHECK-NEXT:  onnx.return
onnx.graph @int4_computes_in_floats(%x: f32[M, 64]) {
  %q = onnx.Constant random(1) : i4[8, 64]
  %s = onnx.Constant random(2) : f32[8, 2]
  %w = quant.dequantize %q, %s {axis = 1, block = 32} : f32[8, 64]
  %t = onnx.Transpose %w {perm = [1, 0]} : f32[64, 8]
  %y = onnx.MatMul %x, %t : f32[M, 8]
  onnx.return %y
}

// CHECK-LABEL: @int8_is_two_halves
// CHECK:       "com.microsoft::MatMulNBits" {{.*}} bits = 4
// CHECK:       "com.microsoft::MatMulNBits" {{.*}} bits = 4
// CHECK-NEXT:  onnx.Add
onnx.graph @int8_is_two_halves(%x: f32[M, 64]) {
  %q = onnx.Constant random(1) : i8[64, 8]
  %s = onnx.Constant random(2) : f32[8]
  %w = quant.dequantize %q, %s {axis = 1} : f32[64, 8]
  %y = onnx.MatMul %x, %w : f32[M, 8]
  onnx.return %y
}

// CHECK-LABEL: @a_weight_with_other_readers_is_stored_once
// CHECK-NOT:   MatMulNBits
// CHECK:       onnx.DequantizeLinear
onnx.graph @a_weight_with_other_readers_is_stored_once(%x: f32[M, 64]) {
  %q = onnx.Constant random(1) : i4[64, 8]
  %s = onnx.Constant random(2) : f32[2, 8]
  %w = quant.dequantize %q, %s {axis = 0, block = 32} : f32[64, 8]
  %y = onnx.MatMul %x, %w : f32[M, 8]
  onnx.return %y, %w
}

// CHECK-LABEL: @whole_groups_are_sorted
// CHECK:       %[[X:.*]] = onnx.Gather %x, {{.*}} {axis = -1}
// CHECK:       onnx.MatMul %[[X]]
onnx.graph @whole_groups_are_sorted(%x: f32[M, 4]) {
  %q = onnx.Constant random(1) : i4[4, 8]
  %s = onnx.Constant random(2) : f32[2, 8]
  %g = onnx.Constant [1, 0, 0, 1] : i32[4, 1]
  %w = quant.dequantize_groups %q, %s, %g {to = f32, axis = 0, block = 2} : f32[4, 8]
  %y = onnx.MatMul %x, %w : f32[M, 8]
  onnx.return %y
}

// CHECK-LABEL: @uneven_groups_are_looked_up
// CHECK:       onnx.Gather %s,
// CHECK:       onnx.MatMul %x
onnx.graph @uneven_groups_are_looked_up(%x: f32[M, 4]) {
  %q = onnx.Constant random(1) : i4[4, 8]
  %s = onnx.Constant random(2) : f32[2, 8]
  %g = onnx.Constant [1, 0, 1, 1] : i32[4, 1]
  %w = quant.dequantize_groups %q, %s, %g {to = f32, axis = 0, block = 2} : f32[4, 8]
  %y = onnx.MatMul %x, %w : f32[M, 8]
  onnx.return %y
}
