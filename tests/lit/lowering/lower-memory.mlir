// RUN: opt-tool --pass=lower-memory %s | filecheck %s
// RUN: not opt-tool --pass='lower-memory{target=tensorrt}' %s 2>&1 | filecheck %s --check-prefix=TRT

// CHECK-LABEL: @a_load_becomes_an_event_and_a_constant
// CHECK-NEXT:  memory.event {action = "load", name = "w"
// CHECK-NEXT:  %w = onnx.Constant random(1)
// CHECK-NEXT:  onnx.Add %x, %w
onnx.graph @a_load_becomes_an_event_and_a_constant(%x: f32[8]) {
  %b = memory.buffer {name = "w", value = random(f32, [8], 1)} : remote<f32[8]>
  %w = memory.load %b : f32[8]
  %y = onnx.Add %x, %w : f32[8]
  onnx.return %y
}

// CHECK-LABEL: @an_updated_variable_becomes_an_input_and_an_output(%x: f32[8], %w: f32[8])
// CHECK:       onnx.return {{.*}}w.next
// TRT:         error: {{.*}}TensorRT engines keep no training state
onnx.graph @an_updated_variable_becomes_an_input_and_an_output(%x: f32[8]) {
  %w = memory.variable : f32[8]
  %y = onnx.Add %x, %w : f32[8]
  %w1 = memory.update %w, %y : f32[8]
  onnx.return %y
}
