// RUN: opt-tool --target tensorrt --lower --split-input-file --verify-diagnostics %s

onnx.graph @unsupported_op(%x: f32[2, 2]) {
  // expected-error @+1 {{Det: TensorRT has no such op}}
  %y = onnx.Det %x : f32[]
  onnx.return %y
}

// -----

// The parser ignores domains, and would take this for the standard op.
onnx.graph @foreign_op(%x: f32[2]) {
  // expected-error @+1 {{com.example::Relu: TensorRT has no such op}}
  %y = onnx.custom "com.example::Relu" %x : f32[2]
  onnx.return %y
}

// -----

onnx.graph @plugins_pass(%x: f32[2]) {
  %y = onnx.custom "com.example::Fancy" %x {plugin_version = "1"} : f32[2]
  onnx.return %y
}

// -----

onnx.graph @element_type(%x: i16[2]) {
  // expected-error @+1 {{TensorRT has no type i16}}
  %y = onnx.Neg %x : i16[2]
  onnx.return %y
}

// -----

onnx.graph @fp8_collective(%x: f8e4m3fn[2]) attributes {mesh = {tp = 2}} {
  // expected-error @+1 {{TensorRT does not run it on f8e4m3fn}}
  %y = collective.all_gather %x {over = "tp", axis = 0} : f8e4m3fn[4]
  onnx.return %y
}

// -----

onnx.graph @rank(%x: f32[1, 1, 1, 1, 1, 1, 1, 1, 2]) {
  // expected-error @+1 {{more than TensorRT's 8 dims}}
  %y = onnx.Neg %x : f32[1, 1, 1, 1, 1, 1, 1, 1, 2]
  onnx.return %y
}

// -----

onnx.graph @computed_axes(%x: f32[2, 3], %axes: i64[1]) {
  // expected-error @+1 {{TensorRT needs axes to be a constant}}
  %y = onnx.ReduceSum %x, %axes : f32[?, ?]
  onnx.return %y
}

// -----

onnx.graph @scatter_add(%x: f32[4], %at: i64[2, 1], %new: f32[2]) {
  // expected-error @+1 {{cannot scatter with a reduction}}
  %y = onnx.ScatterND %x, %at, %new {reduction = "add"} : f32[4]
  onnx.return %y
}
