// RUN: opt-tool '--pass=quantize-cache{format=int8}' %s | filecheck %s --check-prefixes=CHECK,INT8
// RUN: opt-tool '--pass=quantize-cache{format=fp8}' %s | filecheck %s --check-prefixes=CHECK,FP8

// INT8:       %past: i8[B, 2, P, 8]
// FP8:        %past: f8e4m3fn[B, 2, P, 8]
// CHECK:      %past_scale: f32[B, 2, P, 1]
// CHECK:      %[[NEW:.*]] = quant.scale {{.*}} : f32[B, 2, S, 1]
// CHECK:      %[[SCALES:.*]] = onnx.Concat %past_scale, %[[NEW]] {axis = 2}
// INT8-NEXT:  %[[CODES:.*]] = onnx.Concat %past, {{.*}} : i8[B, 2, P + S, 8]
// INT8-NEXT:  %keys = quant.dequantize %[[CODES]], %[[SCALES]]
// FP8:        %[[CODES:.*]] = quant.quantize {{.*}} : f8e4m3fn[B, 2, P + S, 8]
// CHECK:      %y = onnx.Attention %new, %keys, %keys
// CHECK-NEXT: onnx.return %y, %[[CODES]] as "present", %[[SCALES]] as "present_scale"
onnx.graph @step(%new: f32[B, 2, S, 8], %past: f32[B, 2, P, 8]) {
  %same = onnx.Concat %past {axis = 2} : f32[B, 2, P, 8]
  %keys = onnx.Concat %same, %new {axis = 2} : f32[B, 2, P + S, 8]
  %y = onnx.Attention %new, %keys, %keys : f32[B, 2, S, 8]
  onnx.return %y, %keys as "present"
}
