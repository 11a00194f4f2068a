// RUN: opt-tool --pass=lower-fused %s | filecheck %s --check-prefixes=CHECK,ONNX
// RUN: opt-tool --pass='lower-fused{target=tensorrt}' %s | filecheck %s --check-prefixes=CHECK,TRT

// CHECK-LABEL: @equal_groups_become_a_batch
// CHECK:       onnx.MatMul {{.*}} : f32[2, 3, 4]
// CHECK-NOT:   MatMul
onnx.graph @equal_groups_become_a_batch(%x: f32[6, 8], %w: f32[2, 8, 4]) {
  %y = tensor.grouped_matmul %x, %w {sizes = [3, 3]} : f32[6, 4]
  onnx.return %y
}

// CHECK-LABEL: @quantized_groups_stay_apart_for_tensorrt
// ONNX:        onnx.MatMul {{.*}} : f32[2, 3, 4]
// TRT:         onnx.MatMul {{.*}} : f32[3, 4]
// TRT:         onnx.MatMul {{.*}} : f32[3, 4]
onnx.graph @quantized_groups_stay_apart_for_tensorrt(%x: f32[6, 8], %q: i8[2, 8, 4], %s: f32[]) {
  %w = quant.dequantize %q, %s : f32[2, 8, 4]
  %y = tensor.grouped_matmul %x, %w {sizes = [3, 3]} : f32[6, 4]
  onnx.return %y
}

// CHECK-LABEL: @halves_are_summed_in_f32_for_onnxruntime
// ONNX:        onnx.ScatterElements {{.*}} : f32[4]
// TRT:         onnx.ScatterElements {{.*}} : f16[4]
onnx.graph @halves_are_summed_in_f32_for_onnxruntime(%x: f16[4], %i: i64[2], %u: f16[2]) {
  %y = onnx.ScatterElements %x, %i, %u {reduction = "add"} : f16[4]
  onnx.return %y
}
