// RUN: opt-tool --split-input-file --verify-diagnostics %s

onnx.graph @scales_per_block(%q: i4[80, 8], %s: f32[2, 8]) {
  // expected-error@+1 {{i4[80, 8] needs scales of shape [3, 8], not [2, 8]}}
  %w = quant.dequantize %q, %s {axis = 0, block = 32} : f32[80, 8]
  onnx.return %w
}

// -----

onnx.graph @block_without_axis(%q: i4[64, 8], %s: f32[2, 8]) {
  // expected-error@+1 {{block needs an axis}}
  %w = quant.dequantize %q, %s {block = 32} : f32[64, 8]
  onnx.return %w
}

// -----

onnx.graph @zero_point_type(%x: f32[8], %s: f32[], %z: u8[]) {
  // expected-error@+1 {{the zero point is u8, but to is i8}}
  %q = quant.quantize %x, %s, %z {to = i8} : i8[8]
  onnx.return %q
}

// -----

onnx.graph @not_a_quantized_type(%x: f32[8], %s: f32[]) {
  // expected-error@+1 {{cannot quantize to f16}}
  %q = quant.quantize %x, %s {to = f16} : f16[8]
  onnx.return %q
}

// -----

onnx.graph @two_levels(%x: f32[4, 32]) {
  // expected-error@+1 {{takes a tensor scale if, and only if, scale_type is f8e4m3fn}}
  %q, %s = quant.quantize_blocks %x {to = f4e2m1, axis = 1, block = 16, scale_type = f8e4m3fn} : f4e2m1[4, 32], f8e4m3fn[4, 2]
  onnx.return %q
}

// -----

onnx.graph @zero_point_without_range(%high: f32[]) {
  // expected-error@+1 {{gives a zero point if, and only if, it is given a minimum}}
  %s, %z = quant.scale %high {to = u8} : f32[], u8[]
  onnx.return %s
}
