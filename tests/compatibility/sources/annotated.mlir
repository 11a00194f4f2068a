onnx.graph @annotated(%x: f32[B, 8]) attributes {mesh = {tp = 2}} {
  %w = onnx.Constant random(1) : f32[8, 16]
  %rows = collective.shard %w {over = "tp", axis = 0} : f32[8, 16]
  %h = onnx.MatMul %x, %rows : f32[B, 16]
  %y = collective.shard %h {over = "tp"} : f32[B, 16]
  %columns = collective.shard %w {over = "tp", sharding = shard<tp, 1 = [0:1 | 1:2] of 2 x 8>} : f32[8, 16]
  %z = onnx.MatMul %x, %columns : f32[B, 16]
  onnx.return %y, %z
}
