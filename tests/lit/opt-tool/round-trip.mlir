// RUN: opt-tool %s | opt-tool | filecheck %s
// RUN: opt-tool --print-generic %s | filecheck %s --check-prefix=GENERIC
// RUN: opt-tool --mlir-print-op-generic %s | opt-tool - | filecheck %s
// RUN: opt-tool --no-locations %s | filecheck %s --check-prefix=BARE

// CHECK:   %y = onnx.Relu %x : f32[B, 4] loc("layer/relu")
// GENERIC: "onnx.Relu"(%x)
// BARE:    %y = onnx.Relu %x : f32[B, 4]
// BARE-NOT: loc(
onnx.graph @main(%x: f32[B, 4]) {
  %y = onnx.Relu %x : f32[B, 4] loc("layer/relu")
  onnx.return %y
}
