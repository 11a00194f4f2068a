// RUN: opt-tool --pass='stream-memory{phases=3 weights=off-chip,sharded trace}' %s 2>&1 | filecheck --check-prefixes=CHECK,OFF %s
// RUN: opt-tool --pass='stream-memory{phases=3 weights=on-chip,sharded trace}' %s 2>&1 | filecheck --check-prefixes=CHECK,ON %s

// 64 x 128 is the sharding minimum of 8192 elements, and 64 x 127 is under it.
// CHECK: w: {{o[nf]+}}-chip, sharded over all (the weight setting)
// CHECK: narrow: {{o[nf]+}}-chip (the weight setting; under the sharding minimum of 8192)
// OFF:   w | [upload] _ | [main 0] LGA | [main 1] _ | [main 2] _ | [main 3] _ | [main 4] LGSA | [accumulate] _ | [download] _
// ON:    w | [upload] LA | [main 0] GA | [main 1] A | [main 2] A | [main 3] A | [main 4] GA | [accumulate] A | [download] SA
// CHECK: memory.buffer {name = "w", over = "dp", shape = [64, 128], sharded = "all", {{.*}} : remote<f32[2048]>
// ON:    memory.context {name = "upload"}
// CHECK: %w = memory.load %w.buffer
// ON:    memory.phase {index = -1}
// CHECK-NEXT: memory.gather %w {over = "dp"} : f32[64, 128]
// ON:    memory.context {name = "download"}
// CHECK: memory.store %w.buffer, %w1
onnx.graph @sharded(%x: f32[64, 64]) attributes {mesh = {dp = 4}} {
  %w = memory.variable {value = random(f32, [64, 128], 1)} : f32[64, 128]
  %narrow = onnx.Constant random(2) : f32[64, 127]
  memory.phase {index = 0}
  %y = onnx.MatMul %x, %w : f32[64, 128]
  %z = onnx.MatMul %x, %narrow : f32[64, 127]
  memory.loss %y
  memory.phase {index = 4}
  %back = onnx.Gemm %y, %w {transB = 1} : f32[64, 64]
  %gradient = onnx.MatMul %back, %y : f32[64, 128]
  %new = onnx.Sub %w, %gradient : f32[64, 128]
  %w1 = memory.update %w, %new : f32[64, 128]
  onnx.return %z
}
