// RUN: opt-tool --pass='pp-shard{shares=3,1}' %s | filecheck %s
// RUN: opt-tool --pass='pp-shard{shares=3,1}' %s | opt-tool --pass=fuse-attention | filecheck %s

// The shares hold when another pass has the stages joined and cut afresh.
// CHECK: @main_stage1(%c: f32[B, 16])
onnx.graph @main(%x: f32[B, 16]) {
  %w1 = onnx.Constant random(1) : f32[16, 16]
  %w2 = onnx.Constant random(2) : f32[16, 16]
  %w3 = onnx.Constant random(3) : f32[16, 16]
  %w4 = onnx.Constant random(4) : f32[16, 16]
  %a = onnx.MatMul %x, %w1 : f32[B, 16]
  %b = onnx.MatMul %a, %w2 : f32[B, 16]
  %c = onnx.MatMul %b, %w3 : f32[B, 16]
  %y = onnx.MatMul %c, %w4 : f32[B, 16]
  onnx.return %y
}
