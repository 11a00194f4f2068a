// RUN: opt-tool '--pass=quantize{format=int8}' --verify-diagnostics %s

onnx.graph @what_stays_float(%x: f32[M, 8], %ids: i64[M], %positions: f32[1, S]) {
  %w = onnx.Constant random(1) : f32[8, 8]
  %h = onnx.MatMul %x, %w : f32[M, 8]

  %table = onnx.Constant random(2) : f32[32, 8]
  %rows = onnx.Gather %table, %ids : f32[M, 8]
  // expected-remark@+1 {{table stays float: Gather reads it too}}
  %logits = onnx.Gemm %rows, %table {transB = 1} : f32[M, 32]

  %frequencies = onnx.Constant random(3) : f32[4, 1]
  // expected-remark@+1 {{frequencies stays float: it is an outer product's factor}}
  %angles = onnx.MatMul %frequencies, %positions : f32[4, S]
  onnx.return %h, %logits, %angles
}
