// Three experts, each a SwiGLU MLP on its own rows of x.
//
//   opt-tool --pass=tp-shard,sink-split examples/experts.mlir
//
// tp-shard halves every weight and adds an all-reduce. sink-split then turns the six matmuls into
// two grouped ones, with one activation between them.

onnx.graph @experts(%x: f32[12, 32]) {
  %x0, %x1, %x2 = onnx.Split %x {axis = 0} : f32[4, 32], f32[4, 32], f32[4, 32]

  %gate_up0 = onnx.Constant random(1) : f32[32, 128]
  %down0 = onnx.Constant random(2) : f32[64, 32]
  %h0 = onnx.MatMul %x0, %gate_up0 : f32[4, 128]
  %gate0, %up0 = onnx.Split %h0 {axis = 1} : f32[4, 64], f32[4, 64]
  %sigmoid0 = onnx.Sigmoid %gate0 : f32[4, 64]
  %swish0 = onnx.Mul %gate0, %sigmoid0 : f32[4, 64]
  %act0 = onnx.Mul %swish0, %up0 : f32[4, 64]
  %y0 = onnx.MatMul %act0, %down0 : f32[4, 32]

  %gate_up1 = onnx.Constant random(3) : f32[32, 128]
  %down1 = onnx.Constant random(4) : f32[64, 32]
  %h1 = onnx.MatMul %x1, %gate_up1 : f32[4, 128]
  %gate1, %up1 = onnx.Split %h1 {axis = 1} : f32[4, 64], f32[4, 64]
  %sigmoid1 = onnx.Sigmoid %gate1 : f32[4, 64]
  %swish1 = onnx.Mul %gate1, %sigmoid1 : f32[4, 64]
  %act1 = onnx.Mul %swish1, %up1 : f32[4, 64]
  %y1 = onnx.MatMul %act1, %down1 : f32[4, 32]

  %gate_up2 = onnx.Constant random(5) : f32[32, 128]
  %down2 = onnx.Constant random(6) : f32[64, 32]
  %h2 = onnx.MatMul %x2, %gate_up2 : f32[4, 128]
  %gate2, %up2 = onnx.Split %h2 {axis = 1} : f32[4, 64], f32[4, 64]
  %sigmoid2 = onnx.Sigmoid %gate2 : f32[4, 64]
  %swish2 = onnx.Mul %gate2, %sigmoid2 : f32[4, 64]
  %act2 = onnx.Mul %swish2, %up2 : f32[4, 64]
  %y2 = onnx.MatMul %act2, %down2 : f32[4, 32]

  %y = onnx.Concat %y0, %y1, %y2 {axis = 0} : f32[12, 32]
  onnx.return %y
}
