// RUN: opt-tool --pass='tp-shard{sequence}' %s | filecheck %s

// CHECK-LABEL: @bias_residual_and_norm_see_a_part_of_the_tokens
// CHECK:      %[[PART:.*]] = collective.reduce_scatter {{.*}} {axis = 1, over = "tp"} : f32[B, ceildiv(S, 2), 8]
// CHECK-NEXT: onnx.Add %[[PART]], %bias
// CHECK:      onnx.RMSNormalization {{.*}} : f32[B, ceildiv(S, 2), 8]
// CHECK-NEXT: collective.all_gather
// CHECK-NOT:  all_reduce
onnx.graph @bias_residual_and_norm_see_a_part_of_the_tokens(%x: f32[B, S, 8]) {
  %w = onnx.Constant random(1) : f32[8, 16]
  %v = onnx.Constant random(2) : f32[16, 8]
  %bias = onnx.Constant random(3) : f32[8]
  %scale = onnx.Constant random(4) : f32[8]
  %h = onnx.MatMul %x, %w : f32[B, S, 16]
  %r = onnx.Relu %h : f32[B, S, 16]
  %s = onnx.MatMul %r, %v : f32[B, S, 8]
  %b = onnx.Add %s, %bias : f32[B, S, 8]
  %sum = onnx.Add %x, %b : f32[B, S, 8]
  %y = onnx.RMSNormalization %sum, %scale : f32[B, S, 8]
  onnx.return %y
}

// CHECK-LABEL: @annotated_rows_are_gathered_for_divided_columns
// CHECK:      collective.all_gather %x {axis = 0, over = "tp"} : f32[8, 8]
// CHECK:      %y = collective.reduce_scatter %s.partial {axis = 0, over = "tp"} : f32[4, 8]
onnx.graph @annotated_rows_are_gathered_for_divided_columns(%x: f32[8, 8]) {
  %w = onnx.Constant random(1) : f32[8, 16]
  %v = onnx.Constant random(2) : f32[16, 8]
  %rows = collective.shard %x {over = "tp", axis = 0} : f32[8, 8]
  %columns = collective.shard %w {over = "tp", axis = 1} : f32[8, 16]
  %h = onnx.MatMul %rows, %columns : f32[8, 16]
  %r = onnx.Relu %h : f32[8, 16]
  %s = onnx.MatMul %r, %v : f32[8, 8]
  %y = collective.shard %s {over = "tp", axis = 0} : f32[8, 8]
  onnx.return %y
}
