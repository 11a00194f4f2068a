onnx.graph @placed(%x: f32[B, 5]) attributes {mesh = {dp = 2}} {
  %w = onnx.Constant random(1) : f32[5, 3]
  %part = memory.shard %w : f32[8]
  %whole = memory.gather %part : f32[5, 3]
  %h = onnx.MatMul %x, %whole : f32[B, 3]
  %kept = memory.place %h {location = "off-chip", priority = 1, recompute = false} : f32[B, 3]
  %y = onnx.Relu %kept : f32[B, 3]
  onnx.return %y
}
