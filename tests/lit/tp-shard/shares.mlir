// RUN: opt-tool --pass='tp-shard{shares=3,1}' %s | filecheck %s
// RUN: not opt-tool --pass='tp-shard{shares=3,1 ranks=3}' %s 2>&1 | filecheck %s --check-prefix=COUNT
// RUN: not opt-tool --pass='tp-shard{shares=3,0}' %s 2>&1 | filecheck %s --check-prefix=ZERO

// COUNT: tp-shard: 3 ranks need 3 shares, not 2
// ZERO:  tp-shard: shares must be positive numbers

// CHECK:      onnx.MatMul %x, %up : f32[B, tp[48, 16]]
// CHECK:      collective.all_reduce
onnx.graph @main(%x: f32[B, 16]) {
  %up = onnx.Constant random(1) : f32[16, 64]
  %down = onnx.Constant random(2) : f32[64, 16]
  %h = onnx.MatMul %x, %up : f32[B, 64]
  %y = onnx.MatMul %h, %down : f32[B, 16]
  onnx.return %y
}
