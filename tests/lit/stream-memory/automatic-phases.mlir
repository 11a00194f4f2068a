// RUN: opt-tool --pass='stream-memory{phases=2}' %s | filecheck --check-prefix=TWO %s
// RUN: opt-tool --pass='stream-memory{phases=3}' %s | filecheck --check-prefix=THREE %s

// TWO-LABEL: @equal_costs
// TWO:      index = 0
// TWO-NEXT: %a =
// TWO-NEXT: %b =
// TWO-NEXT: index = 1
// TWO-NEXT: %c =
// TWO-NEXT: %d =

// THREE-LABEL: @equal_costs
// THREE:      index = 0
// THREE-NEXT: %a =
// THREE-NEXT: index = 1
// THREE-NEXT: %b =
// THREE-NEXT: index = 2
// THREE-NEXT: %c =
// THREE-NEXT: %d =
onnx.graph @equal_costs(%x: f32[10]) {
  %w = onnx.Constant random(1) : f32[10]
  %a = onnx.Mul %x, %w : f32[10]
  %b = onnx.Mul %a, %w : f32[10]
  %c = onnx.Mul %b, %w : f32[10]
  %d = onnx.Mul %c, %w : f32[10]
  onnx.return %d
}

// THREE-LABEL: @one_costly_op
// THREE:      index = 0
// THREE-NEXT: %a =
// THREE-NEXT: index = 1
// THREE-NEXT: %b =
// THREE-NEXT: %c =
// THREE-NEXT: onnx.return
onnx.graph @one_costly_op(%x: f32[4]) {
  %large = onnx.Constant random(1) : f32[4, 10]
  %w = onnx.Constant random(2) : f32[10]
  %a = onnx.MatMul %x, %large : f32[10]
  %b = onnx.Mul %a, %w : f32[10]
  %c = onnx.Mul %b, %w : f32[10]
  onnx.return %c
}

// The user's phase wins, and no op runs in an earlier phase than its producer.
// TWO-LABEL: @raised_to_the_producer
// TWO:      index = 0
// TWO-NEXT: %free =
// TWO-NEXT: index = 1
// TWO-NEXT: %late =
// TWO-NEXT: %raised =
onnx.graph @raised_to_the_producer(%x: f32[4]) {
  memory.phase {index = 1}
  %late = onnx.Relu %x : f32[4]
  memory.phase {index = 0}
  %raised = onnx.Neg %late : f32[4]
  %free = onnx.Abs %x : f32[4]
  onnx.return %raised, %free
}

// TWO-LABEL: @priorities_rank_free_ops
// TWO:      %high =
// TWO-NEXT: %plain =
// TWO-NEXT: %low =
onnx.graph @priorities_rank_free_ops(%x: f32[4]) {
  %low = onnx.Relu %x : f32[4]
  %0 = memory.place %low {priority = -1.0e6} : f32[4]
  %plain = onnx.Neg %x : f32[4]
  %high = onnx.Abs %x : f32[4]
  %1 = memory.place %high {priority = 0.5} : f32[4]
  onnx.return %0, %plain, %1
}
