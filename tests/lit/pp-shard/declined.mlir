// RUN: opt-tool --pass='pp-shard{ranks=3}' --split-input-file --verify-diagnostics %s

// expected-error@+1 {{cannot make 3 stages of @short: it can be cut at 1 place; use ranks=2 or fewer}}
onnx.graph @short(%x: f32[B, 8]) {
  %w1 = onnx.Constant random(1) : f32[8, 8]
  %w2 = onnx.Constant random(2) : f32[8, 8]
  %a = onnx.MatMul %x, %w1 : f32[B, 8]
  %y = onnx.MatMul %a, %w2 : f32[B, 8]
  onnx.return %y
}

// -----

// expected-error@+1 {{it can be cut at 0 places, since a is no tensor of known rank (f32[*])}}
onnx.graph @unranked(%x: f32[*]) {
  %w1 = onnx.Constant random(1) : f32[8, 8]
  %w2 = onnx.Constant random(2) : f32[8, 8]
  %a = onnx.MatMul %x, %w1 : f32[*]
  %y = onnx.MatMul %a, %w2 : f32[*]
  onnx.return %y
}

// -----

onnx.graph @with_phases(%x: f32[B, 8]) {
  // expected-error@+1 {{cannot cut a graph that has phases; let stream-memory add them}}
  memory.phase {index = 0}
  %y = onnx.Relu %x : f32[B, 8]
  onnx.return %y
}
