// RUN: opt-tool --pass=lower-for-tensorrt --verify-diagnostics %s | filecheck %s

// CHECK-LABEL: @branches_of_two_lengths
onnx.graph @branches_of_two_lengths(%new: f32[S], %past: f32[P], %cached: bool[1]) {
  // expected-warning@+1 {{compile each by itself, with --input-values cached:0 and cached:1}}
  %present = onnx.If %cached : f32[?0] region then_branch() {
    %both = onnx.Concat %past, %new {axis = 0} : f32[P + S]
    onnx.return %both
  } region else_branch() {
    onnx.return %new
  }
  onnx.return %present
}

// CHECK-LABEL: @a_growing_state
onnx.graph @a_growing_state(%x: f32[2], %count: i64[]) {
  // expected-warning@+1 {{cannot build a loop whose carried values change their shapes}}
  %all = onnx.Loop %count, none, %x : f32[?1] region body(%i: i64[], %go: bool[], %state: f32[?0]) {
    %longer = onnx.Concat %state, %x {axis = 0} : f32[?0 + 2]
    onnx.return %go, %longer
  }
  onnx.return %all
}
