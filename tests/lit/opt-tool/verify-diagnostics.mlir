// RUN: opt-tool --split-input-file --verify-diagnostics %s

onnx.graph @same_line(%x: f32[4]) {
  %y = onnx.Rleu %x : f32[4] // expected-error {{did you mean onnx.Relu?}}
  onnx.return %y
}

// -----

onnx.graph @offset(%x: f32[4]) {
  // expected-error @+1 {{the result is declared f32[5]}}
  %y = onnx.Relu %x : f32[5]
  onnx.return %y
}

// -----

onnx.graph @below(%x: f32[4]) {
  // expected-error-re @below {{declared f32[{{[0-9]+}}]}}
  // Comments between are passed over.
  %y = onnx.Relu %x : f32[55]
  onnx.return %y
}

// -----

onnx.graph @above(%x: f32[4]) {
  %y = onnx.Relu %x {slope = 2} : f32[4]
  // expected-error@above {{no attribute "slope"}}
  onnx.return %y
}
