// RUN: opt-tool --split-input-file --verify-diagnostics %s

onnx.graph @a(%x: f32[B]) attributes {stage = {model = "m", over = "pp", index = 0, count = 2, inputs = ["x"], outputs = ["y"]}} {
  %h = onnx.Relu %x : f32[B]
  onnx.return %h
}
// expected-error@+1 {{it takes "h" as f16[B], but that is f32[B]}}
onnx.graph @b(%h: f16[B]) attributes {stage = {model = "m", over = "pp", index = 1, count = 2}} {
  onnx.return %h as "y"
}

// -----

onnx.graph @a(%x: f32[B]) attributes {stage = {model = "m", over = "pp", index = 0, count = 2, inputs = ["x"], outputs = ["y"]}} {
  %h = onnx.Relu %x : f32[B]
  onnx.return %h
}
// expected-error@+1 {{"g" is no input of the model, nor an earlier output}}
onnx.graph @b(%g: f32[B]) attributes {stage = {model = "m", over = "pp", index = 1, count = 2}} {
  onnx.return %g as "y"
}

// -----

// expected-error@+1 {{the 3 stages of @m must all be here, in order}}
onnx.graph @a(%x: f32[B]) attributes {stage = {model = "m", over = "pp", index = 0, count = 3, inputs = ["x"], outputs = ["y"]}} {
  onnx.return %x as "h"
}
onnx.graph @c(%h: f32[B]) attributes {stage = {model = "m", over = "pp", index = 2, count = 3}} {
  onnx.return %h as "y"
}
