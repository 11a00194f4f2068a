// RUN: opt-tool '--pass=quantize{format=int8}' %s | filecheck %s --check-prefix=INT8
// RUN: opt-tool '--pass=quantize{format=nvfp4 activations=dynamic}' %s | filecheck %s --check-prefix=NVFP4

// INT8:      %w_quantized = onnx.Constant quantized(random({{.*}} : i8[64, 8]
// INT8-NEXT: %w_scale = onnx.Constant {{.*}} : f32[8]
// INT8-NEXT: %w = quant.dequantize %w_quantized, %w_scale {axis = 1}
// INT8-NEXT: onnx.MatMul %x, %w

// NVFP4:      %[[UPPER:.*]] = quant.scale {{.*}} {scale_type = f8e4m3fn, to = f4e2m1}
// NVFP4-NEXT: quant.quantize_blocks %x, %[[UPPER]] {axis = 1, block = 16
// NVFP4:      %w_quantized = {{.*}} : f4e2m1[64, 8]
// NVFP4-NEXT: %w_scale = {{.*}} : f8e4m3fn[4, 8]
// NVFP4-NEXT: %w_tensor_scale = {{.*}} : f32[]
// NVFP4-NEXT: %[[STEPS:.*]] = quant.dequantize %w_scale, %w_tensor_scale
// NVFP4-NEXT: %w = quant.dequantize %w_quantized, %[[STEPS]] {axis = 0, block = 16}
onnx.graph @linear(%x: f32[M, 64]) {
  %w = onnx.Constant random(1) : f32[64, 8]
  %y = onnx.MatMul %x, %w : f32[M, 8]
  onnx.return %y
}
