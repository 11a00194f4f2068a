// RUN: opt-tool --split-input-file --verify-diagnostics --pass='stream-memory{optimizer=orthogonal:2,min-sharded:2 accumulators=none,min-sharded:2}' %s | filecheck %s

// CHECK-LABEL: @orthogonal_pairs_among_eight
// CHECK:      %[[PART:.*]] = collective.reduce_scatter %g {axis = 0, group = "orthogonal:2", over = "dp", reduce = "max"} : f32[4]
// CHECK-NEXT: collective.all_reduce %[[PART]] {group = "consecutive:4", over = "dp", reduce = "max"} : f32[4]
onnx.graph @orthogonal_pairs_among_eight(%g: f32[8]) attributes {mesh = {dp = 8}} {
  %m = memory.variable {role = "optimizer"} : f32[8]
  %largest = collective.all_reduce %g {over = "dp", reduce = "max"} : f32[8]
  %m1 = memory.update %m, %largest : f32[8]
  onnx.return %g
}

// -----

// CHECK-LABEL: @groups_of_one_still_combine_gradients
// CHECK-NOT:  reduce_scatter
// CHECK:      %[[SUM:.*]] = collective.all_reduce {{.*}} {over = "dp"} : f32[15]
// CHECK-NEXT: %new = onnx.Add %m, %[[SUM]] : f32[15]
onnx.graph @groups_of_one_still_combine_gradients(%g: f32[5, 3]) attributes {mesh = {dp = 4}} {
  %m = memory.variable {role = "accumulator"} : f32[5, 3]
  %sum = collective.all_reduce %g {over = "dp"} : f32[5, 3]
  %new = onnx.Add %m, %sum : f32[5, 3]
  %m1 = memory.update %m, %new : f32[5, 3]
  onnx.return %g
}

// -----

// CHECK-LABEL: @equal_domains_need_none
// CHECK:      collective.reduce_scatter %g {axis = 0, group = "orthogonal:2", over = "dp"} : f32[4]
// CHECK-NOT:  all_reduce
// CHECK:      onnx.return
onnx.graph @equal_domains_need_none(%g: f32[8]) attributes {mesh = {dp = 4}} {
  %m = memory.variable {role = "optimizer", shared = "orthogonal:2"} : f32[8]
  %sum = collective.all_reduce %g {over = "dp", group = "orthogonal:2"} : f32[8]
  %m1 = memory.update %m, %sum : f32[8]
  onnx.return %g
}

// -----

onnx.graph @other_domains_are_refused(%g: f32[8]) attributes {mesh = {dp = 4}} {
  // expected-error @+1 {{m is equal within consecutive:2 groups, so it cannot be sharded over orthogonal:2}}
  %m = memory.variable {role = "optimizer", shared = "consecutive:2"} : f32[8]
  %sum = collective.all_reduce %g {over = "dp", group = "consecutive:2"} : f32[8]
  %m1 = memory.update %m, %sum : f32[8]
  onnx.return %g
}
