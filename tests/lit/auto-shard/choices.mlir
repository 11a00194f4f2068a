// RUN: opt-tool --pass=auto-shard --machine 3xh100 --load requests=1 %s 2>&1 | filecheck %s
// RUN: not opt-tool --pass=auto-shard %s 2>&1 | filecheck %s --check-prefix=MACHINE
// RUN: not opt-tool --pass=tp-shard,auto-shard --machine 3xh100 %s 2>&1 | filecheck %s --check-prefix=DIVIDED

// MACHINE: auto-shard needs --machine
// DIVIDED: auto-shard needs a model that no pass has divided

// CHECK:      1. 3xh100:
// CHECK-NEXT: --pass='tp-shard{ranks=3}'
// CHECK:      onnx.MatMul %x, %up : f32[B, 16384]
onnx.graph @main(%x: f32[B, 8192]) {
  %up = onnx.Constant random(1) : f32[8192, 49152]
  %down = onnx.Constant random(2) : f32[49152, 8192]
  %h = onnx.MatMul %x, %up : f32[B, 49152]
  %y = onnx.MatMul %h, %down : f32[B, 8192]
  onnx.return %y
}
