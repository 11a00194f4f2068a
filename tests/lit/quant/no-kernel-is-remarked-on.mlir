// RUN: opt-tool --pass='quantize{format=int8 symmetric=false}' --target tensorrt --lower %s 2>&1 | filecheck %s
// RUN: opt-tool --pass='quantize{format=int8}' --target tensorrt --lower %s 2>&1 | filecheck %s --check-prefix=NATIVE
// RUN: opt-tool --pass='quantize{format=int4}' --target tensorrt --lower %s 2>&1 | filecheck %s --check-prefix=INT4

// INT4:       remark: {{.*}}block=64
// INT4:       onnx.Constant {{.*}} : i4[
// CHECK:      remark: {{.*}}TensorRT has no quantized form for this op
// NATIVE-NOT: remark
// NATIVE:     onnx.DequantizeLinear
onnx.graph @main(%x: f32[B, 8]) {
  %w = onnx.Constant random(1) : f32[8, 16]
  %y = onnx.MatMul %x, %w : f32[B, 16]
  onnx.return %y
}
