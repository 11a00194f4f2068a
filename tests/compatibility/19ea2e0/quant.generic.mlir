"builtin.module"() ({
  "onnx.graph"() ({
  ^bb0(%x: !onnx.tensor<f32[2, 32]>):
    %high = "onnx.ReduceMax"(%x) {keepdims = #onnx.value<0>} : (!onnx.tensor<f32[2, 32]>) -> !onnx.tensor<f32[]>
    %low = "onnx.ReduceMin"(%x) {keepdims = #onnx.value<0>} : (!onnx.tensor<f32[2, 32]>) -> !onnx.tensor<f32[]>
    %scale, %zero = "quant.scale"(%high, %low) {to = #onnx.value<u8>} : (!onnx.tensor<f32[]>, !onnx.tensor<f32[]>) -> (!onnx.tensor<f32[]>, !onnx.tensor<u8[]>)
    %q = "quant.quantize"(%x, %scale, %zero) {to = #onnx.value<u8>} : (!onnx.tensor<f32[2, 32]>, !onnx.tensor<f32[]>, !onnx.tensor<u8[]>) -> !onnx.tensor<u8[2, 32]>
    %ranged = "quant.dequantize"(%q, %scale, %zero) : (!onnx.tensor<u8[2, 32]>, !onnx.tensor<f32[]>, !onnx.tensor<u8[]>) -> !onnx.tensor<f32[2, 32]>
    %step = "quant.scale"(%high) {to = #onnx.value<i8>} : (!onnx.tensor<f32[]>) -> !onnx.tensor<f32[]>
    %r = "quant.quantize"(%x, %step) {to = #onnx.value<i8>} : (!onnx.tensor<f32[2, 32]>, !onnx.tensor<f32[]>) -> !onnx.tensor<i8[2, 32]>
    %symmetric = "quant.dequantize"(%r, %step) : (!onnx.tensor<i8[2, 32]>, !onnx.tensor<f32[]>) -> !onnx.tensor<f32[2, 32]>
    %mx, %powers = "quant.quantize_blocks"(%x) {to = #onnx.value<f8e4m3fn>, axis = #onnx.value<1>, block = #onnx.value<32>, scale_type = #onnx.value<f8e8m0>} : (!onnx.tensor<f32[2, 32]>) -> (!onnx.tensor<f8e4m3fn[2, 32]>, !onnx.tensor<f8e8m0[2, 1]>)
    %blocks = "quant.dequantize"(%mx, %powers) {axis = #onnx.value<1>, block = #onnx.value<32>} : (!onnx.tensor<f8e4m3fn[2, 32]>, !onnx.tensor<f8e8m0[2, 1]>) -> !onnx.tensor<f32[2, 32]>
    "onnx.return"(%ranged, %symmetric, %blocks) {names = #onnx.value<["ranged", "symmetric", "blocks"]>, types = #onnx.value<[f32[2, 32], f32[2, 32], f32[2, 32]]>} : (!onnx.tensor<f32[2, 32]>, !onnx.tensor<f32[2, 32]>, !onnx.tensor<f32[2, 32]>) -> ()
  }) {sym_name = #onnx.value<"quant">} : () -> ()
}) : () -> ()
