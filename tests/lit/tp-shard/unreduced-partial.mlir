// RUN: not opt-tool --pass=shard-localise %s 2>&1 | filecheck %s

// CHECK: error: Relu: reads a partial value
onnx.graph @main(%x: f32[B, 8] shard<tp, 1 = [0:1 | 1:2] of 2 x 4>) attributes {mesh = {tp = 2}} {
  %w = onnx.Constant random(1) : f32[8, 4] shard<tp, 0 = [0:1 | 1:2] of 2 x 4>
  %h = onnx.MatMul %x, %w : f32[B, 4] shard<tp, partial sum>
  %y = onnx.Relu %h : f32[B, 4]
  onnx.return %y
}
