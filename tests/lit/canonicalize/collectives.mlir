// RUN: opt-tool --pass=canonicalize %s | filecheck %s

// CHECK-LABEL: @partial_sums_meet_before_reducing
// CHECK-NEXT:  %[[SUM:.*]] = onnx.Add %a, %b
// CHECK-NEXT:  %y = collective.all_reduce %[[SUM]]
onnx.graph @partial_sums_meet_before_reducing(%a: f32[4], %b: f32[4]) attributes {mesh = {tp = 2}} {
  %c = collective.all_reduce %a {over = "tp"} : f32[4]
  %d = collective.all_reduce %b {over = "tp"} : f32[4]
  %y = onnx.Add %c, %d : f32[4]
  onnx.return %y
}

// CHECK-LABEL: @a_slice_cancels_a_gather
// CHECK-NEXT:  onnx.return %x as "y"
onnx.graph @a_slice_cancels_a_gather(%x: f32[4]) attributes {mesh = {tp = 2}} {
  %all = collective.all_gather %x {over = "tp", axis = 0} : f32[8]
  %y = collective.slice %all {over = "tp", axis = -1} : f32[4]
  onnx.return %y
}
