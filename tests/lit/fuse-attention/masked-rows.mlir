// RUN: opt-tool --pass=fuse-attention --split-input-file %s | filecheck %s

// CHECK-LABEL: @lowest_is_raised_and_the_mask_gets_a_row_per_query
// CHECK:       %[[FILL:.*]] = onnx.Constant -3.4028233e+38
// CHECK-NEXT:  %[[MASK:.*]] = onnx.Where %visible, %zero, %[[FILL]]
// CHECK-NEXT:  %[[ROWS:.*]] = onnx.Expand %[[MASK]] : f32[B, 1, S, T]
// CHECK-NEXT:  onnx.Attention %q, %{{.*}}, %v, %[[ROWS]]
onnx.graph @lowest_is_raised_and_the_mask_gets_a_row_per_query(%q: f32[B, 4, S, 8], %kt: f32[B, 4, 8, T], %v: f32[B, 4, T, 8], %visible: bool[B, 1, 1, T]) {
  %zero = onnx.Constant 0.0 : f32[]
  %fill = onnx.Constant -3.4028235e+38 : f32[]
  %mask = onnx.Where %visible, %zero, %fill : f32[B, 1, 1, T]
  %s = onnx.MatMul %q, %kt : f32[B, 4, S, T]
  %masked = onnx.Add %s, %mask : f32[B, 4, S, T]
  %p = onnx.Softmax %masked : f32[B, 4, S, T]
  %y = onnx.MatMul %p, %v : f32[B, 4, S, 8]
  onnx.return %y
}

// -----

// CHECK-LABEL: @guarded_infinity_is_a_boolean_mask
// CHECK:       onnx.Attention %q, %{{.*}}, %v, %visible
onnx.graph @guarded_infinity_is_a_boolean_mask(%q: f32[B, 4, S, 8], %kt: f32[B, 4, 8, T], %v: f32[B, 4, T, 8], %visible: bool[B, 1, S, T]) {
  %zero = onnx.Constant 0.0 : f32[]
  %fill = onnx.Constant -inf : f32[]
  %mask = onnx.Where %visible, %zero, %fill : f32[B, 1, S, T]
  %s = onnx.MatMul %q, %kt : f32[B, 4, S, T]
  %masked = onnx.Add %s, %mask : f32[B, 4, S, T]
  %p = onnx.Softmax %masked : f32[B, 4, S, T]
  %bad = onnx.IsNaN %p : bool[B, 4, S, T]
  %guarded = onnx.Where %bad, %zero, %p : f32[B, 4, S, T]
  %y = onnx.MatMul %guarded, %v : f32[B, 4, S, 8]
  onnx.return %y
}

// -----

// CHECK-LABEL: @unguarded_infinity_still_gives_nan
// CHECK:       onnx.ReduceMax %mask
// CHECK:       %[[NAN:.*]] = onnx.Constant nan
// CHECK-NEXT:  %[[MASK:.*]] = onnx.Where %{{.*}}, %[[NAN]], %mask
// CHECK-NEXT:  onnx.Attention %q, %{{.*}}, %v, %[[MASK]]
onnx.graph @unguarded_infinity_still_gives_nan(%q: f32[B, 4, S, 8], %kt: f32[B, 4, 8, T], %v: f32[B, 4, T, 8], %visible: bool[B, 1, S, T]) {
  %zero = onnx.Constant 0.0 : f32[]
  %fill = onnx.Constant -inf : f32[]
  %mask = onnx.Where %visible, %zero, %fill : f32[B, 1, S, T]
  %s = onnx.MatMul %q, %kt : f32[B, 4, S, T]
  %masked = onnx.Add %s, %mask : f32[B, 4, S, T]
  %p = onnx.Softmax %masked : f32[B, 4, S, T]
  %y = onnx.MatMul %p, %v : f32[B, 4, S, 8]
  onnx.return %y
}

// -----

// CHECK-LABEL: @weights_are_never_infinite
// CHECK-NEXT:  onnx.Attention %q, %k, %v
// CHECK-NEXT:  onnx.return
onnx.graph @weights_are_never_infinite(%q: f32[B, 4, S, 8], %k: f32[B, 4, T, 8], %v: f32[B, 4, T, 8]) {
  %large = onnx.Constant 1000.0 : f32[]
  %kt = onnx.Transpose %k {perm = [0, 1, 3, 2]} : f32[B, 4, 8, T]
  %s = onnx.MatMul %q, %kt : f32[B, 4, S, T]
  %p = onnx.Softmax %s : f32[B, 4, S, T]
  %infinite = onnx.IsInf %p : bool[B, 4, S, T]
  %w = onnx.Where %infinite, %large, %p : f32[B, 4, S, T]
  %y = onnx.MatMul %w, %v : f32[B, 4, S, 8]
  onnx.return %y
}
