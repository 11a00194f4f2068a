onnx.graph @quant(%x: f32[2, 32]) {
  %high = onnx.ReduceMax %x {keepdims = 0} : f32[]
  %low = onnx.ReduceMin %x {keepdims = 0} : f32[]
  %scale, %zero = quant.scale %high, %low {to = u8} : f32[], u8[]
  %q = quant.quantize %x, %scale, %zero {to = u8} : u8[2, 32]
  %ranged = quant.dequantize %q, %scale, %zero : f32[2, 32]
  %step = quant.scale %high {to = i8} : f32[]
  %r = quant.quantize %x, %step, none {to = i8} : i8[2, 32]
  %symmetric = quant.dequantize %r, %step, none : f32[2, 32]
  %mx, %powers = quant.quantize_blocks %x {to = f8e4m3fn, axis = 1, block = 32, scale_type = f8e8m0} : f8e4m3fn[2, 32], f8e8m0[2, 1]
  %blocks = quant.dequantize %mx, %powers {axis = 1, block = 32} : f32[2, 32]
  onnx.return %ranged, %symmetric, %blocks
}
