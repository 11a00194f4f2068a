"builtin.module"() ({
  "onnx.graph"() ({
  ^bb0(%x: !onnx.tensor<f32[8, 4]>, %n: !onnx.tensor<u8[8, 4]>):
    %w = "onnx.Constant"() {value = #onnx.value<random(f32, [3, 4, 2], 1)>} : () -> !onnx.tensor<f32[3, 4, 2]>
    %bias = "onnx.Constant"() {value = #onnx.value<random(f32, [3, 2], 2)>} : () -> !onnx.tensor<f32[3, 2]>
    %h = "tensor.grouped_matmul"(%x, %w) {sizes = #onnx.value<[3, 0, 5]>} : (!onnx.tensor<f32[8, 4]>, !onnx.tensor<f32[3, 4, 2]>) -> !onnx.tensor<f32[8, 2]>
    %y = "tensor.grouped_bias"(%h, %bias) {sizes = #onnx.value<[3, 0, 5]>} : (!onnx.tensor<f32[8, 2]>, !onnx.tensor<f32[3, 2]>) -> !onnx.tensor<f32[8, 2]>
    %codes = "onnx.Constant"() {value = #onnx.value<random(u8, [2, 4, 2], 3)>} : () -> !onnx.tensor<u8[2, 4, 2]>
    %zero = "onnx.Constant"() {value = #onnx.value<dense(u8, [], 2)>} : () -> !onnx.tensor<u8[]>
    %zeros = "onnx.Constant"() {value = #onnx.value<dense(u8, [2, 1], [1, 3])>} : () -> !onnx.tensor<u8[2, 1]>
    %plain = "tensor.grouped_matmul_integer"(%n, %codes) {sizes = #onnx.value<[3, 5]>} : (!onnx.tensor<u8[8, 4]>, !onnx.tensor<u8[2, 4, 2]>) -> !onnx.tensor<i32[8, 2]>
    %second = "tensor.grouped_matmul_integer"(%n, %codes, %zeros) <{absent = #onnx.value<[2]>}> {sizes = #onnx.value<[3, 5]>} : (!onnx.tensor<u8[8, 4]>, !onnx.tensor<u8[2, 4, 2]>, !onnx.tensor<u8[2, 1]>) -> !onnx.tensor<i32[8, 2]>
    %both = "tensor.grouped_matmul_integer"(%n, %codes, %zero, %zeros) {sizes = #onnx.value<[3, 5]>} : (!onnx.tensor<u8[8, 4]>, !onnx.tensor<u8[2, 4, 2]>, !onnx.tensor<u8[]>, !onnx.tensor<u8[2, 1]>) -> !onnx.tensor<i32[8, 2]>
    "onnx.return"(%y, %plain, %second, %both) {names = #onnx.value<["y", "plain", "second", "both"]>, types = #onnx.value<[f32[8, 2], i32[8, 2], i32[8, 2], i32[8, 2]]>} : (!onnx.tensor<f32[8, 2]>, !onnx.tensor<i32[8, 2]>, !onnx.tensor<i32[8, 2]>, !onnx.tensor<i32[8, 2]>) -> ()
  }) {sym_name = #onnx.value<"grouped">} : () -> ()
}) : () -> ()
