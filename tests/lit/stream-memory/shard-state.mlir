// RUN: opt-tool --pass='shard-state{optimizer=sharded,min-sharded:2}' %s | filecheck %s

// The state is a shard, and its update needs only that part of the summed gradient.
// CHECK:      %m = memory.variable {{.*}}sharded = "all"} : f32[4]
// CHECK-NEXT: %[[PART:.*]] = collective.reduce_scatter %g
// CHECK-NEXT: %new = onnx.Add %m, %[[PART]] : f32[4]
// CHECK-NEXT: memory.update %m, %new : f32[4]
onnx.graph @momentum(%g: f32[8]) attributes {mesh = {dp = 2}} {
  %m = memory.variable {role = "optimizer"} : f32[8]
  %sum = collective.all_reduce %g {over = "dp"} : f32[8]
  %new = onnx.Add %m, %sum : f32[8]
  %m1 = memory.update %m, %new : f32[8]
  onnx.return %g
}
