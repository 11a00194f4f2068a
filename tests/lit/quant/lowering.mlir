// RUN: opt-tool --lower %s | filecheck %s --check-prefixes=CHECK,ONNX
// RUN: opt-tool --lower --target tensorrt %s | filecheck %s --check-prefixes=CHECK,TRT
// RUN: opt-tool --pass=lower-quant %s | filecheck %s --check-prefixes=CHECK,ONNX
// RUN: opt-tool --pass='lower-quant{target=tensorrt}' %s | filecheck %s --check-prefixes=CHECK,TRT

// CHECK-LABEL: @dynamic_u8
// ONNX-NEXT:   onnx.DynamicQuantizeLinear %x
// ONNX-NEXT:   onnx.DequantizeLinear
// TRT-NOT:     u8
// TRT:         onnx.Round
// TRT-NOT:     u8
// CHECK:       onnx.return
onnx.graph @dynamic_u8(%x: f32[M, 8]) {
  %high = onnx.ReduceMax %x {keepdims = 0} : f32[]
  %low = onnx.ReduceMin %x {keepdims = 0} : f32[]
  %s, %z = quant.scale %high, %low {to = u8} : f32[], u8[]
  %q = quant.quantize %x, %s, %z {to = u8} : u8[M, 8]
  %y = quant.dequantize %q, %s, %z : f32[M, 8]
  onnx.return %y
}

// CHECK-LABEL: @zero_point_in_mid_range
// ONNX:        onnx.QuantizeLinear %x, %s, %z : u8[M, 8]
// TRT:         %[[Q:.*]] = onnx.QuantizeLinear %x, %s {output_dtype = i8}
// TRT-NEXT:    onnx.DequantizeLinear %[[Q]], %s : f32[M, 8]
onnx.graph @zero_point_in_mid_range(%x: f32[M, 8]) {
  %s = onnx.Constant 0.5 : f32[]
  %z = onnx.Constant 128 : u8[]
  %q = quant.quantize %x, %s, %z {to = u8} : u8[M, 8]
  %y = quant.dequantize %q, %s, %z : f32[M, 8]
  onnx.return %y
}

// CHECK-LABEL: @unsigned_blocks_with_zero_points
// ONNX:        "com.microsoft::MatMulNBits" {{.*}} {K = 96, N = 8, accuracy_level = 4, bits = 4, block_size = 32}
// TRT:         onnx.Constant recentre({{.*}}) : i4[96, 8]
// TRT:         onnx.Sub {{.*}} : f32[3, 32, 8]
// TRT-NEXT:    onnx.Mul
onnx.graph @unsigned_blocks_with_zero_points(%x: f32[M, 96]) {
  %q = onnx.Constant random(1) : u4[96, 8]
  %s = onnx.Constant random(2) : f32[3, 8]
  %z = onnx.Constant random(3) : u4[3, 8]
  %w = quant.dequantize %q, %s, %z {axis = 0, block = 32, accuracy_level = 4} : f32[96, 8]
  %y = onnx.MatMul %x, %w : f32[M, 8]
  onnx.return %y
}

// CHECK-LABEL: @mxfp8
// ONNX:        onnx.QuantizeLinear {{.*}} {axis = 1, block_size = 32, output_dtype = f8e4m3fn}
// TRT-NEXT:    "trt::TRT_MXFP8DynamicQuantize" %x {axis = 1, block_size = 32, output_dtype = 17}
// TRT-NEXT:    "trt::TRT_MXFP8DequantizeLinear" {{.*}} {axis = 1, block_size = 32, output_dtype = 1}
onnx.graph @mxfp8(%x: f32[M, 64]) {
  %q, %s = quant.quantize_blocks %x {to = f8e4m3fn, axis = 1, block = 32, scale_type = f8e8m0} : f8e4m3fn[M, 64], f8e8m0[M, 2]
  %y = quant.dequantize %q, %s {axis = 1, block = 32} : f32[M, 64]
  onnx.return %y
}

// CHECK-LABEL: @fp4_weights_stay_four_bits
// ONNX:        onnx.Constant reinterpret({{.*}}, u4) : u4[8, 32]
// ONNX:        onnx.Gather
// TRT:         onnx.DequantizeLinear %q, %s {axis = 1, block_size = 16}
onnx.graph @fp4_weights_stay_four_bits(%s: f32[8, 2]) {
  %q = onnx.Constant random(1) : f4e2m1[8, 32]
  %w = quant.dequantize %q, %s {axis = 1, block = 16} : f32[8, 32]
  onnx.return %w
}
