// An MLP around a custom op, which squared_relu.py describes.
onnx.graph @mlp(%x: f32[B, 64]) {
  %up = onnx.Constant random(1) : f32[64, 256]
  %down = onnx.Constant random(2) : f32[256, 64]
  %wide = onnx.MatMul %x, %up : f32[B, 256]
  %active = onnx.custom "trt::SquaredRelu" %wide : f32[B, 256]
  %y = onnx.MatMul %active, %down : f32[B, 64]
  onnx.return %y
}
