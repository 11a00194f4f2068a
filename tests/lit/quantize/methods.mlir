// RUN: python -c "import numpy as n, sys; n.savez(sys.argv[1], x=n.float32(n.random.default_rng(0).normal(size=(64, 32)) * n.arange(32)))" %t.npz
// RUN: opt-tool '--pass=quantize{format=int8 method=smooth strength=0.5 activations=per-token calibration=%t.npz}' %s | filecheck %s --check-prefix=SMOOTH
// RUN: opt-tool '--pass=tp-shard,quantize{format=int4 method=gptq calibration=%t.npz}' %s -o %t.mlir
// RUN: filecheck %s --check-prefix=GPTQ < %t.mlir

// The norm's weight takes on the first factors. Nothing before a Tanh can, so a Mul stays there.
// SMOOTH:      %up_rescaled_quantized = onnx.Constant quantized(scaled(random(
// SMOOTH:      %gain_rescaled = onnx.Constant scaled(random(
// SMOOTH-NEXT: %n_rescaled = onnx.RMSNormalization %x, %gain_rescaled
// SMOOTH-NEXT: onnx.Abs %n_rescaled
// SMOOTH:      %a = onnx.Tanh %h
// SMOOTH-NEXT: %a_factors = onnx.Constant
// SMOOTH-NEXT: %a_rescaled = onnx.Mul %a, %a_factors
// SMOOTH:      %y = onnx.MatMul {{.*}}, %down_rescaled

// Sharding waits, and then takes its parts of the codes.
// GPTQ:     %up_quantized = onnx.Constant take(file(i4, [32, 128]
// GPTQ:     %down_quantized = onnx.Constant take(file(i4, [128, 32]
// GPTQ-NOT: rescaled
// GPTQ:     collective.all_reduce
onnx.graph @mlp(%x: f32[M, 32]) {
  %up = onnx.Constant random(1) : f32[32, 128]
  %down = onnx.Constant random(2) : f32[128, 32]
  %gain = onnx.Constant random(3) : f32[32]
  %n = onnx.RMSNormalization %x, %gain : f32[M, 32]
  %h = onnx.MatMul %n, %up : f32[M, 128]
  %a = onnx.Tanh %h : f32[M, 128]
  %y = onnx.MatMul %a, %down : f32[M, 32]
  onnx.return %y
}
