// RUN: opt-tool --pass=shard-propagate %s | filecheck %s --check-prefix=TYPES
// RUN: opt-tool --pass=shard-propagate,shard-collectives %s | opt-tool --pass=shard-localise | filecheck %s
// RUN: opt-tool --pass=shard-propagate,shard-collectives %s | opt-tool --pass='tp-shard{over=model}' | filecheck %s
// RUN: not opt-tool --pass=shard-collectives %s 2>&1 | filecheck %s --check-prefix=EARLY
// RUN: not opt-tool --pass=shard-localise %s 2>&1 | filecheck %s --check-prefix=OPEN
// RUN: not opt-tool --pass='shard-propagate{over=tp}' %s 2>&1 | filecheck %s --check-prefix=AXIS
// RUN: not opt-tool --pass=shard-propagate,cp-shard %s 2>&1 | filecheck %s --check-prefix=HALF
// RUN: opt-tool --pass=shard-propagate,canonicalize %s 2>&1 | filecheck %s --check-prefix=OTHER
// RUN: opt-tool --pass=shard-propagate %s | opt-tool --pass='quantize{format=int8},tp-shard{over=model}' --verify

// TYPES: onnx.MatMul {{.*}} : f32[B, 16] shard<model, partial sum>
// CHECK: %w = {{.*}} : f32[4, 16]
// CHECK: %y = collective.all_reduce %y.partial {over = "model"}
// EARLY: the types do not follow this annotation; run shard-propagate first
// OPEN:  run shard-propagate and shard-collectives first
// AXIS:  the mesh has no axis "tp"
// HALF:  cp-shard works over cp, but the model is half divided over model
// OTHER: warning: canonicalize did nothing: the model is half divided
onnx.graph @main(%x: f32[B, 8]) attributes {mesh = {model = 2}} {
  %w = onnx.Constant random(1) : f32[8, 16]
  %rows = collective.shard %w {over = "model", axis = 0} : f32[8, 16]
  %y = onnx.MatMul %x, %rows : f32[B, 16]
  onnx.return %y
}
