onnx.graph @weights(%x: f32[2, 4]) {
  %listed = onnx.Constant [1.5, -2.0, 0.25, 3.0] : f32[4]
  %bytes = onnx.Constant 1.0 : f32[]
  %noise = onnx.Constant random(7) : f32[2, 4]
  %filled = onnx.Constant fill(0.5) : f32[2, 4]
  %taken = onnx.Constant take(random(f32, [2, 8], 1), 1, [[0, 1], [5, 8]]) : f32[2, 4]
  %turned = onnx.Constant transpose(random(f32, [4, 2], 2), [1, 0]) : f32[2, 4]
  %reshaped = onnx.Constant reshape(random(f32, [8], 3), [2, 4]) : f32[2, 4]
  %widened = onnx.Constant cast(random(f16, [2, 4], 4), f32) : f32[2, 4]
  %joined = onnx.Constant concat([random(f32, [1, 4], 5), random(f32, [1, 4], 6)], 0) : f32[2, 4]
  %y = onnx.Sum %x, %listed, %bytes, %noise, %filled, %taken, %turned, %reshaped, %widened, %joined : f32[2, 4]
  onnx.return %y
}
