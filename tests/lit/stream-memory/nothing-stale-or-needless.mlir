// RUN: opt-tool --pass='stream-memory{weights=off-chip place="shard*=off-chip+orthogonal:2"}' %s | filecheck %s

// CHECK-LABEL: @gathered_again_after_a_write
// CHECK:      %[[NEW:.*]] = memory.update
// CHECK:      %[[FRESH:.*]] = memory.gather %[[NEW]]
// CHECK:      %z = onnx.MatMul %y, %[[FRESH]]
onnx.graph @gathered_again_after_a_write(%x: f32[8, 8]) attributes {mesh = {dp = 2}} {
  %shard = memory.variable {value = random(f32, [8, 8], 1)} : f32[8, 8]
  memory.phase {index = 0}
  %y = onnx.MatMul %x, %shard : f32[8, 8]
  %written = memory.update %shard, %y : f32[8, 8]
  memory.phase {index = 1}
  %z = onnx.MatMul %y, %written : f32[8, 8]
  onnx.return %z
}

// Orthogonal groups of 2 among 8 replicas: halves of 15 elements and one of padding, not quarters.
// CHECK-LABEL: @orthogonal_shards_are_sized_by_the_group
// CHECK:      memory.buffer {{.*}}dp[0, 0, 0, 0, 8, 8, 8, 8]{{.*}} : remote<f32[8]>
// CHECK:      memory.gather %shard {group = "orthogonal:2", over = "dp"} : f32[5, 3]
onnx.graph @orthogonal_shards_are_sized_by_the_group(%x: f32[B, 5]) attributes {mesh = {dp = 8}} {
  %shard = onnx.Constant random(1) : f32[5, 3]
  %y = onnx.MatMul %x, %shard : f32[B, 3]
  onnx.return %y
}

// CHECK-LABEL: @a_view_is_rebuilt_and_never_stored
// CHECK-NOT:  memory.store
// CHECK:      memory.phase {index = 3}
// CHECK-NEXT: %[[AGAIN:.*]] = memory.load %w.buffer
// CHECK-NEXT: memory.phase {index = 4}
// CHECK-NEXT: %[[VIEW:.*]] = onnx.Transpose %[[AGAIN]]
// CHECK-NEXT: onnx.MatMul %a, %[[VIEW]]
// CHECK-NEXT: onnx.return
onnx.graph @a_view_is_rebuilt_and_never_stored(%x: f32[B, 8]) attributes {mesh = {dp = 2}} {
  %w = onnx.Constant random(1) : f32[8, 8]
  %shard = memory.variable : f32[2]
  memory.phase {index = 0}
  %view = onnx.Transpose %w {perm = [1, 0]} : f32[8, 8]
  %a = onnx.MatMul %x, %view : f32[B, 8]
  memory.phase {index = 4}
  %y = onnx.MatMul %a, %view : f32[B, 8]
  onnx.return %y
}
