// RUN: opt-tool --pass=tp-shard,sink-split --verify %S/../../../examples/experts.mlir | filecheck %s

// CHECK-LABEL: @experts
// CHECK-SAME:  mesh = {tp = 2}
// CHECK-NEXT:  %[[GATE_UP:.*]] = onnx.Constant {{.*}} : f32[3, 32, 64]
// CHECK-NEXT:  %[[H:.*]] = tensor.grouped_matmul %x, %[[GATE_UP]] {{.*}}sizes = [4, 4, 4]
// CHECK-NEXT:  %[[GATE:.*]], %[[UP:.*]] = onnx.Split %[[H]] {axis = 1} : f32[12, 32], f32[12, 32]
// CHECK-NEXT:  %[[ACT:.*]] = onnx.SwiGLU %[[GATE]], %[[UP]]
// CHECK-NEXT:  %[[DOWN:.*]] = onnx.Constant {{.*}} : f32[3, 32, 32]
// CHECK-NEXT:  %[[PARTIAL:.*]] = tensor.grouped_matmul %[[ACT]], %[[DOWN]]
// CHECK-NEXT:  %[[Y:.*]] = collective.all_reduce %[[PARTIAL]]
// CHECK-NEXT:  onnx.return %[[Y]]
