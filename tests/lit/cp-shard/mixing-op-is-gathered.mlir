// RUN: opt-tool --pass=cp-shard --verify-diagnostics %s | filecheck %s

// CHECK:      %[[WHOLE:.*]] = collective.all_gather %h
// CHECK-NEXT: onnx.custom "acme::Scan" %[[WHOLE]] : f32[B, 8, 4]
onnx.graph @main(%x: f32[B, 8, 4]) {
  %w = onnx.Constant random(1) : f32[4, 4]
  %h = onnx.MatMul %x, %w : f32[B, 8, 4]
  // expected-remark@+1 {{its input is gathered: acme::Scan has no rule for dividing it}}
  %y = onnx.custom "acme::Scan" %h : f32[B, 8, 4]
  onnx.return %y
}
