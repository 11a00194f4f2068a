// RUN: opt-tool --no-locations --pass='cut-ops{largest=128KiB}' %s | filecheck %s

// A matmul is cut by columns, and the pieces of its weight keep the weight's annotation.
// CHECK:      %"w[:,0:128]" = onnx.Constant take(
// CHECK-NEXT: %[[W0:.*]] = memory.place %"w[:,0:128]" {location = "off-chip"}
// CHECK-NEXT: %[[Y0:.*]] = onnx.MatMul %x, %[[W0]] : f32[1, 128]
// CHECK-NEXT: %"w[:,128:256]" = onnx.Constant take(
// CHECK-NEXT: %[[W1:.*]] = memory.place %"w[:,128:256]" {location = "off-chip"}
// CHECK-NEXT: %[[Y1:.*]] = onnx.MatMul %x, %[[W1]] : f32[1, 128]
// CHECK-NEXT: %y = onnx.Concat %[[Y0]], %[[Y1]] {axis = 1}
onnx.graph @columns(%x: f32[1, 256]) {
  %w = onnx.Constant random(0) : f32[256, 256]
  %far = memory.place %w {location = "off-chip"} : f32[256, 256]
  %y = onnx.MatMul %x, %far : f32[1, 256]
  onnx.return %y
}
