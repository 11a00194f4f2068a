// RUN: opt-tool --pass='quantize{format=int8},int8-kernels' --lower %s | filecheck %s
// RUN: opt-tool --pass=int8-kernels %s 2>&1 | filecheck %s --check-prefix=FLOAT

// CHECK:      "com.microsoft::MatMulNBits" %x, {{.*}} accuracy_level = 4, bits = 8, block_size = 64}
// CHECK-NEXT: onnx.return
// FLOAT:      warning: int8-kernels found no integer weight
onnx.graph @main(%x: f32[B, 64]) {
  %w = onnx.Constant random(1) : f32[64, 16]
  %y = onnx.MatMul %x, %w : f32[B, 16]
  onnx.return %y
}
