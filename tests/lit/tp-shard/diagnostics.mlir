// RUN: opt-tool --pass='tp-shard{vocabulary=false}' --split-input-file --verify-diagnostics %s

// expected-warning@unknown {{tp-shard divided nothing}}
onnx.graph @an_unknown_op_keeps_its_block_whole(%x: f32[B, 8]) {
  %up = onnx.Constant random(1) : f32[8, 16]
  %down = onnx.Constant random(2) : f32[16, 8]
  %h = onnx.MatMul %x, %up : f32[B, 16]
  %a = onnx.custom "acme::Mix" %h : f32[B, 16]
  // expected-remark@+1 {{stays replicated (with h): acme::Mix a has no rule for dividing it}}
  %y = onnx.MatMul %a, %down : f32[B, 8]
  onnx.return %y
}

// -----

onnx.graph @annotations_that_contradict(%x: f32[B, 8]) {
  %w = onnx.Constant random(1) : f32[8, 16]
  %x1 = collective.shard %x {over = "tp", axis = 1} : f32[B, 8]
  %w1 = collective.shard %w {over = "tp", axis = 1} : f32[8, 16]
  // expected-error@+1 {{x divided on axis 1 (line 18), but w divided on axis 1 (line 19)}}
  %y = onnx.MatMul %x1, %w1 : f32[B, 16]
  onnx.return %y
}
