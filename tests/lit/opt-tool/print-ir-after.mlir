// RUN: opt-tool --pass=canonicalize --print-ir-after-all --timing --lower %s 2>&1 | filecheck %s

// CHECK:     IR Dump After canonicalize
// CHECK-NOT: onnx.Neg
// CHECK:     collective.all_reduce
// CHECK:     IR Dump After lower-collectives
// CHECK:     trt::DistCollective
// CHECK:     Execution time report
// CHECK:     canonicalize
// CHECK:     total
onnx.graph @main(%x: f32[4]) attributes {mesh = {tp = 2}} {
  %dead = onnx.Neg %x : f32[4]
  %y = collective.all_reduce %x {over = "tp"} : f32[4]
  onnx.return %y
}
