// RUN: opt-tool --pass=tp-shard %s | filecheck %s

// CHECK-LABEL: @blocks_are_not_cut
// CHECK-DAG:   i4[tp[64, 32], 8]
// CHECK-DAG:   f32[tp[2, 1], 8]
// CHECK:       collective.all_reduce
onnx.graph @blocks_are_not_cut(%x: f32[M, 8]) {
  %up = onnx.Constant random(1) : f32[8, 96]
  %q = onnx.Constant random(2) : i4[96, 8]
  %s = onnx.Constant random(3) : f32[3, 8]
  %h = onnx.MatMul %x, %up : f32[M, 96]
  %w = quant.dequantize %q, %s {axis = 0, block = 32} : f32[96, 8]
  %y = onnx.MatMul %h, %w : f32[M, 8]
  onnx.return %y
}

// CHECK-LABEL: @a_dynamic_scale_is_reduced
// CHECK:       %[[AMAX:.*]] = collective.all_reduce {{.*}}reduce = "max"
// CHECK-NEXT:  quant.scale %[[AMAX]]
// CHECK-NEXT:  quant.quantize {{.*}} : f8e4m3fn[M, 32]
onnx.graph @a_dynamic_scale_is_reduced(%x: f32[M, 8]) {
  %up = onnx.Constant random(1) : f32[8, 64]
  %down = onnx.Constant random(2) : f32[64, 8]
  %h = onnx.MatMul %x, %up : f32[M, 64]
  %size = onnx.Abs %h : f32[M, 64]
  %amax = onnx.ReduceMax %size {keepdims = 0} : f32[]
  %s = quant.scale %amax {to = f8e4m3fn} : f32[]
  %q = quant.quantize %h, %s {to = f8e4m3fn} : f8e4m3fn[M, 64]
  %r = quant.dequantize %q, %s : f32[M, 64]
  %y = onnx.MatMul %r, %down : f32[M, 8]
  onnx.return %y
}
