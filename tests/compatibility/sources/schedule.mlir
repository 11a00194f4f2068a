onnx.graph @schedule(%x: f32[B, 8]) {
  %w0.buffer = memory.buffer {name = "w0", value = random(f32, [8, 8], 1)} : remote<f32[8, 8]>
  %w1.buffer = memory.buffer {name = "w1", value = random(f32, [8, 8], 2)} : remote<f32[8, 8]>
  memory.phase {index = -1}
  %w0 = memory.load %w0.buffer, none : f32[8, 8]
  memory.phase {index = 0}
  %room = memory.init : f32[8, 8]
  %w1 = memory.load %w1.buffer, %room : f32[8, 8]
  %h = onnx.MatMul %x, %w0 : f32[B, 8]
  memory.phase {index = 1}
  %y = onnx.MatMul %h, %w1 : f32[B, 8]
  onnx.return %y
}
