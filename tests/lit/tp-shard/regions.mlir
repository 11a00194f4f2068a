// RUN: opt-tool --pass=tp-shard %s | filecheck %s

// CHECK-LABEL: @each_branch_reduces_its_own_block
// CHECK:       %up = onnx.Constant take({{.*}}) : f32[8, 8]
// CHECK:       region then_branch
// CHECK:       collective.all_reduce
// CHECK:       region else_branch
// CHECK:       collective.all_reduce
onnx.graph @each_branch_reduces_its_own_block(%x: f32[B, 8], %flag: bool[]) {
  %up = onnx.Constant random(1) : f32[8, 16]
  %down = onnx.Constant random(2) : f32[16, 8]
  %y = onnx.If %flag : f32[B, 8] region then_branch() {
    %h = onnx.MatMul %x, %up : f32[B, 16]
    %a = onnx.Relu %h : f32[B, 16]
    %first = onnx.MatMul %a, %down : f32[B, 8]
    onnx.return %first
  } region else_branch() {
    %g = onnx.MatMul %x, %up : f32[B, 16]
    %t = onnx.Tanh %g : f32[B, 16]
    %second = onnx.MatMul %t, %down : f32[B, 8]
    onnx.return %second
  }
  onnx.return %y
}

// CHECK-LABEL: @a_scan_carries_its_state_in_parts
// CHECK:       onnx.Scan {{.*}} : f32[8], f32[S, 8] region body(%state: f32[8], %token: f32[8])
// CHECK-NOT:   collective
// CHECK:       onnx.return
// CHECK:       collective.all_reduce
onnx.graph @a_scan_carries_its_state_in_parts(%x: f32[S, 8]) {
  %up = onnx.Constant random(1) : f32[8, 16]
  %down = onnx.Constant random(2) : f32[16, 8]
  %start = onnx.Constant random(3) : f32[16]
  %h = onnx.MatMul %x, %up : f32[S, 16]
  %last, %all = onnx.Scan %start, %h {num_scan_inputs = 1} : f32[16], f32[S, 16] region body(%state: f32[16], %token: f32[16]) {
    %sum = onnx.Add %state, %token : f32[16]
    %next = onnx.Tanh %sum : f32[16]
    onnx.return %next as "state", %next as "output"
  }
  %y = onnx.MatMul %all, %down : f32[S, 8]
  onnx.return %y
}

// The Softmax needs the state whole, so carrying parts would cost a gather on every turn.
// CHECK-LABEL: @a_state_that_is_needed_whole_is_carried_whole
// CHECK:       region body(%i: i64[], %go: bool[], %state: f32[B, 16])
// CHECK-NOT:   collective.all_gather
// CHECK:       onnx.return
onnx.graph @a_state_that_is_needed_whole_is_carried_whole(%x: f32[B, 16], %count: i64[]) {
  %last = onnx.Loop %count, none, %x : f32[B, 16] region body(%i: i64[], %go: bool[], %state: f32[B, 16]) {
    %soft = onnx.Softmax %state : f32[B, 16]
    %next = onnx.Neg %soft : f32[B, 16]
    onnx.return %go, %next
  }
  %y = collective.shard %last {over = "tp", axis = 1} : f32[B, 16]
  onnx.return %y
}
