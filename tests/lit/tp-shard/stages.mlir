// RUN: opt-tool --pass=tp-shard --print-ir-after-all %s 2>&1 | filecheck %s

// CHECK-LABEL: After shard-seeds
// CHECK-NEXT:  seeded = "tp"
// CHECK:       collective.shard %h {over = "tp", sharding = shard<tp, 1 = [0:1 | 1:2] of 2 x 8>}
// CHECK-LABEL: After shard-propagate
// CHECK:       %up = {{.*}} : f32[8, 16] shard<tp, 1 = [0:1 | 1:2] of 2 x 8>
// CHECK:       onnx.MatMul %h, %down : f32[B, 8] shard<tp, partial sum>
// CHECK-LABEL: After shard-collectives
// CHECK:       %y = collective.all_reduce %y.partial
// CHECK-LABEL: tp-shard over 2 ranks:
// CHECK-NEXT:  1 block of 1 column-parallel + 1 row-parallel matmuls, in parts of 8: y
// CHECK-NEXT:  weights per rank: 512 B (50% of 1 KiB)
// CHECK-NEXT:  collectives: 1 all_reduce
onnx.graph @mlp(%x: f32[B, 8]) {
  %up = onnx.Constant random(1) : f32[8, 16]
  %down = onnx.Constant random(2) : f32[16, 8]
  %h = onnx.MatMul %x, %up : f32[B, 16]
  %y = onnx.MatMul %h, %down : f32[B, 8]
  onnx.return %y
}
