// RUN: opt-tool --pass=sink-split --split-input-file %s | filecheck %s
// RUN: opt-tool --pass=sink-split --split-input-file --lower --verify %s | filecheck %s --check-prefix=LOWER

// CHECK-LABEL: @equal_groups
// CHECK:       %[[H:.*]] = tensor.grouped_matmul %x, {{.*}}sizes = [2, 2]
// CHECK:       tensor.grouped_bias %[[H]]
// CHECK-NEXT:  onnx.return
// LOWER-LABEL: @equal_groups
// LOWER:       %[[BATCH:.*]] = onnx.Reshape %x : f32[2, 2, 8]
// LOWER-NEXT:  %[[H:.*]] = onnx.MatMul %[[BATCH]], %{{.*}} : f32[2, 2, 3]
// LOWER:       %[[SUM:.*]] = onnx.Add %[[H]]
// LOWER-NEXT:  onnx.Reshape %[[SUM]] : f32[4, 3]
onnx.graph @equal_groups(%x: f32[4, 8]) {
  %w0 = onnx.Constant random(1) : f32[3, 8]
  %w1 = onnx.Constant random(2) : f32[3, 8]
  %b0 = onnx.Constant random(3) : f32[3]
  %b1 = onnx.Constant random(4) : f32[3]
  %a, %b = onnx.Split %x {axis = 0} : f32[2, 8], f32[2, 8]
  %c = onnx.Gemm %a, %w0, %b0 {transB = 1} : f32[2, 3]
  %d = onnx.Gemm %b, %w1, %b1 {transB = 1} : f32[2, 3]
  %y = onnx.Concat %c, %d {axis = 0} : f32[4, 3]
  onnx.return %y
}

// -----
// CHECK-LABEL: @unequal_groups_with_scales_of_their_own
// CHECK:       %[[ROWS:.*]] = onnx.Constant [0.5, 0.25, 0.25, 0.25]
// CHECK-NEXT:  %[[X:.*]] = quant.dequantize %x, %[[ROWS]] {axis = 0}
// CHECK:       %[[W:.*]] = quant.dequantize {{.*}} : f32[2, 8, 3]
// CHECK-NEXT:  tensor.grouped_matmul %[[X]], %[[W]] {{.*}}sizes = [1, 3]
// LOWER-LABEL: @unequal_groups_with_scales_of_their_own
// LOWER-COUNT-2: onnx.MatMul
onnx.graph @unequal_groups_with_scales_of_their_own(%x: i8[4, 8]) {
  %q0 = onnx.Constant random(1) : i8[8, 3]
  %q1 = onnx.Constant random(2) : i8[8, 3]
  %half = onnx.Constant 0.5 : f32[]
  %quarter = onnx.Constant 0.25 : f32[]
  %w0 = quant.dequantize %q0, %quarter : f32[8, 3]
  %w1 = quant.dequantize %q1, %half : f32[8, 3]
  %a, %b = onnx.Split %x {axis = 0} : i8[1, 8], i8[3, 8]
  %fa = quant.dequantize %a, %half : f32[1, 8]
  %fb = quant.dequantize %b, %quarter : f32[3, 8]
  %c = onnx.MatMul %fa, %w0 : f32[1, 3]
  %d = onnx.MatMul %fb, %w1 : f32[3, 3]
  onnx.return %c, %d
}

// -----

// CHECK-LABEL: @stacked_experts
// CHECK:       %[[ROWS:.*]] = onnx.Reshape %x : f32[2*C, 8]
// CHECK:       %[[H:.*]] = tensor.grouped_matmul %[[ROWS]], {{.*}}sizes = [C, C]
// CHECK-NEXT:  onnx.Reshape %[[H]] : f32[2, C, 3]
onnx.graph @stacked_experts(%x: f32[2, C, 8]) {
  %w0 = onnx.Constant random(1) : f32[8, 3]
  %w1 = onnx.Constant random(2) : f32[8, 3]
  %first = onnx.Constant [0] : i64[1]
  %p0, %p1 = onnx.Split %x {axis = 0} : f32[1, C, 8], f32[1, C, 8]
  %x0 = onnx.Squeeze %p0, %first : f32[C, 8]
  %x1 = onnx.Squeeze %p1, %first : f32[C, 8]
  %h0 = onnx.MatMul %x0, %w0 : f32[C, 3]
  %h1 = onnx.MatMul %x1, %w1 : f32[C, 3]
  %u0 = onnx.Unsqueeze %h0, %first : f32[1, C, 3]
  %u1 = onnx.Unsqueeze %h1, %first : f32[1, C, 3]
  %y = onnx.Concat %u0, %u1 {axis = 0} : f32[2, C, 3]
  onnx.return %y
}
