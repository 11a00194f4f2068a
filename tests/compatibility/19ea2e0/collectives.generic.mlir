"builtin.module"() ({
  "onnx.graph"() ({
  ^bb0(%x: !onnx.tensor<f32[4, 8]>):
    %part = "collective.slice"(%x) {over = #onnx.value<"tp">, axis = #onnx.value<1>} : (!onnx.tensor<f32[4, 8]>) -> !onnx.tensor<f32[4, 2]>
    %sum = "collective.all_reduce"(%part) {over = #onnx.value<"tp">} : (!onnx.tensor<f32[4, 2]>) -> !onnx.tensor<f32[4, 2]>
    %most = "collective.all_reduce"(%part) {over = #onnx.value<"tp">, group = #onnx.value<"consecutive:2">, reduce = #onnx.value<"max">} : (!onnx.tensor<f32[4, 2]>) -> !onnx.tensor<f32[4, 2]>
    %mean = "collective.all_reduce"(%most) {over = #onnx.value<"tp">, group = #onnx.value<"orthogonal:2">, reduce = #onnx.value<"avg">} : (!onnx.tensor<f32[4, 2]>) -> !onnx.tensor<f32[4, 2]>
    %second = "collective.broadcast"(%part) {over = #onnx.value<"tp">, root = #onnx.value<1>} : (!onnx.tensor<f32[4, 2]>) -> !onnx.tensor<f32[4, 2]>
    %row = "collective.reduce_scatter"(%part) {over = #onnx.value<"tp">, axis = #onnx.value<0>} : (!onnx.tensor<f32[4, 2]>) -> !onnx.tensor<f32[1, 2]>
    %rows = "collective.all_gather"(%row) {over = #onnx.value<"tp">, axis = #onnx.value<0>} : (!onnx.tensor<f32[1, 2]>) -> !onnx.tensor<f32[4, 2]>
    %swapped = "collective.all_to_all"(%part) {over = #onnx.value<"tp">, split_axis = #onnx.value<0>, concat_axis = #onnx.value<1>} : (!onnx.tensor<f32[4, 2]>) -> !onnx.tensor<f32[1, 8]>
    %whole = "collective.all_gather"(%swapped) {over = #onnx.value<"tp">, axis = #onnx.value<0>} : (!onnx.tensor<f32[1, 8]>) -> !onnx.tensor<f32[4, 8]>
    "onnx.return"(%sum, %mean, %second, %rows, %whole) {names = #onnx.value<["sum", "mean", "second", "rows", "whole"]>, types = #onnx.value<[f32[4, 2], f32[4, 2], f32[4, 2], f32[4, 2], f32[4, 8]]>} : (!onnx.tensor<f32[4, 2]>, !onnx.tensor<f32[4, 2]>, !onnx.tensor<f32[4, 2]>, !onnx.tensor<f32[4, 2]>, !onnx.tensor<f32[4, 8]>) -> ()
  }) {sym_name = #onnx.value<"collectives">, mesh = #onnx.value<{tp = 4}>} : () -> ()
}) : () -> ()
