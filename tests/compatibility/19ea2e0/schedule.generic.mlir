"builtin.module"() ({
  "onnx.graph"() ({
  ^bb0(%x: !onnx.tensor<f32[B, 8]>):
    %w0.buffer = "memory.buffer"() {name = #onnx.value<"w0">, value = #onnx.value<random(f32, [8, 8], 1)>} : () -> !onnx.container<remote<f32[8, 8]>>
    %w1.buffer = "memory.buffer"() {name = #onnx.value<"w1">, value = #onnx.value<random(f32, [8, 8], 2)>} : () -> !onnx.container<remote<f32[8, 8]>>
    "memory.phase"() {index = #onnx.value<-1>} : () -> ()
    %w0 = "memory.load"(%w0.buffer) : (!onnx.container<remote<f32[8, 8]>>) -> !onnx.tensor<f32[8, 8]>
    "memory.phase"() {index = #onnx.value<0>} : () -> ()
    %room = "memory.init"() : () -> !onnx.tensor<f32[8, 8]>
    %w1 = "memory.load"(%w1.buffer, %room) : (!onnx.container<remote<f32[8, 8]>>, !onnx.tensor<f32[8, 8]>) -> !onnx.tensor<f32[8, 8]>
    %h = "onnx.MatMul"(%x, %w0) : (!onnx.tensor<f32[B, 8]>, !onnx.tensor<f32[8, 8]>) -> !onnx.tensor<f32[B, 8]>
    "memory.phase"() {index = #onnx.value<1>} : () -> ()
    %y = "onnx.MatMul"(%h, %w1) : (!onnx.tensor<f32[B, 8]>, !onnx.tensor<f32[8, 8]>) -> !onnx.tensor<f32[B, 8]>
    "onnx.return"(%y) {names = #onnx.value<["y"]>, types = #onnx.value<[f32[B, 8]]>} : (!onnx.tensor<f32[B, 8]>) -> ()
  }) {sym_name = #onnx.value<"schedule">} : () -> ()
}) : () -> ()
