// RUN: python -c "import numpy as n, sys; n.savez(sys.argv[1], x=n.ones((5, 8), 'f'))" %t.npz
// RUN: opt-tool '--pass=calibrate{inputs=%t.npz output=%t.statistics.npz}' %s 2>&1 | filecheck %s
// RUN: opt-tool '--pass=quantize{format=int8 calibration=%t.statistics.npz}' %s | filecheck %s --check-prefix=REUSED

// CHECK:      calibrate: the inputs of 1 weight, up to 5 rows each
// CHECK:      %w = onnx.Constant random(1)
// CHECK-NEXT: %y = onnx.MatMul %x, %w

// REUSED: %x_scale = onnx.Constant 0.007874016
onnx.graph @linear(%x: f32[M, 8]) {
  %w = onnx.Constant random(1) : f32[8, 8]
  %y = onnx.MatMul %x, %w : f32[M, 8]
  onnx.return %y
}
