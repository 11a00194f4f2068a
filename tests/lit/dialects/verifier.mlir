// RUN: opt-tool --split-input-file --verify-diagnostics %s

onnx.graph @contraction(%x: f32[B, 8], %w: f32[6, 4]) {
  // expected-error@+1 {{sizes 8 and 6 must be equal}}
  %y = onnx.MatMul %x, %w : f32[B, 4]
  onnx.return %y
}

// -----

onnx.graph @result_type(%x: f32[B, S + 1]) {
  // expected-error@+1 {{declared f32[B, S], but its type is f32[B, S + 1]}}
  %y = onnx.Relu %x : f32[B, S]
  onnx.return %y
}

// -----

onnx.graph @element_types(%x: f32[4], %h: f16[4]) {
  // expected-error@+1 {{operand B has element type f16, expected f32}}
  %y = onnx.Add %x, %h : f32[4]
  onnx.return %y
}

// -----

onnx.graph @reshape(%x: f32[B, 8]) {
  // expected-error@+1 {{differ in size}}
  %y = onnx.Reshape %x : f32[B, 3, 2]
  onnx.return %y
}

// -----

onnx.graph @attribute(%x: f32[4]) {
  // expected-error@+1 {{no attribute "axes"}}
  %y = onnx.Softmax %x {axes = 0} : f32[4]
  onnx.return %y
}

// -----

onnx.graph @mesh_axis(%x: f32[4]) {
  // expected-error@+1 {{the mesh has no axis "tp"}}
  %y = collective.all_reduce %x {over = "tp"} : f32[4]
  onnx.return %y
}

// -----

onnx.graph @scatter(%x: f32[5]) attributes {mesh = {tp = 2}} {
  // expected-error@+1 {{2 ranks do not divide a dim of 5}}
  %y = collective.reduce_scatter %x {over = "tp", axis = 0} : f32[2]
  onnx.return %y
}

// -----

onnx.graph @unknown_symbol(%x: f32[B, 8]) {
  // expected-error@+1 {{no earlier value has the size T}}
  %y = onnx.dims {values = [T]} : i64[1]
  onnx.return %y
}
