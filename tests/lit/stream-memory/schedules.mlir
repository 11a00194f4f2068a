// DEFINE: %{options} = phases=3 weights=off-chip optimizer=off-chip
// RUN: opt-tool --pass='stream-memory{%{options}}' %s | filecheck --check-prefixes=CHECK,INTERLEAVING %s
// RUN: opt-tool --pass='stream-memory{%{options} schedule=batch}' %s | filecheck --check-prefixes=CHECK,BATCH %s
// RUN: opt-tool --pass='stream-memory{%{options} schedule=batch-clustered-io}' %s | filecheck --check-prefixes=CHECK,CLUSTERED %s

// Phase 3 computes two gradients, updates a and b with momentum, and preloads c for phase 4.
// CHECK-LABEL: memory.phase {index = 3}

// One weight's update is finished before the next starts.
// INTERLEAVING-NEXT: %ga = onnx.MatMul
// INTERLEAVING-NEXT: %gb = onnx.MatMul
// INTERLEAVING-NEXT: memory.init
// INTERLEAVING-NEXT: memory.init
// INTERLEAVING-NEXT: memory.init
// INTERLEAVING-NEXT: memory.load %c.buffer
// INTERLEAVING-NEXT: collective.all_reduce %ga
// INTERLEAVING-NEXT: memory.load %va.buffer
// INTERLEAVING-NEXT: onnx.Add
// INTERLEAVING-NEXT: memory.update %va
// INTERLEAVING-NEXT: memory.store %va.buffer
// INTERLEAVING-NEXT: onnx.Sub
// INTERLEAVING-NEXT: memory.update %a
// INTERLEAVING-NEXT: memory.store %a.buffer
// INTERLEAVING-NEXT: collective.all_reduce %gb
// INTERLEAVING-NEXT: memory.load %vb.buffer

// Like work is grouped: after the compute, or with the loads at the very start.
// BATCH-NEXT:     %ga = onnx.MatMul
// BATCH-NEXT:     %gb = onnx.MatMul
// BATCH-NEXT:     memory.init
// BATCH-NEXT:     memory.init
// BATCH-NEXT:     memory.init
// BATCH-NEXT:     memory.load %va.buffer
// BATCH-NEXT:     memory.load %vb.buffer
// BATCH-NEXT:     memory.load %c.buffer
// BATCH-NEXT:     collective.all_reduce %ga
// BATCH-NEXT:     collective.all_reduce %gb
// BATCH-NOT:      memory.store
// BATCH:          memory.update %b
// BATCH-COUNT-4:  memory.store

// CLUSTERED-NEXT:    memory.init
// CLUSTERED-NEXT:    memory.init
// CLUSTERED-NEXT:    memory.init
// CLUSTERED-NEXT:    memory.load %va.buffer
// CLUSTERED-NEXT:    memory.load %vb.buffer
// CLUSTERED-NEXT:    memory.load %c.buffer
// CLUSTERED-NEXT:    %ga = onnx.MatMul
// CLUSTERED-NEXT:    %gb = onnx.MatMul
// CLUSTERED-NEXT:    collective.all_reduce %ga
// CLUSTERED-NEXT:    collective.all_reduce %gb
// CLUSTERED-NOT:     memory.store
// CLUSTERED:         memory.update %b
// CLUSTERED-COUNT-4: memory.store

// CHECK-LABEL: memory.phase {index = 4}
onnx.graph @two_updates(%x: f32[8, 8]) attributes {mesh = {dp = 2}} {
  %a = memory.variable {value = random(f32, [8, 8], 1)} : f32[8, 8]
  %b = memory.variable {value = random(f32, [8, 8], 2)} : f32[8, 8]
  %c = onnx.Constant random(3) : f32[8, 8]
  %va = memory.variable {role = "optimizer"} : f32[8, 8]
  %vb = memory.variable {role = "optimizer"} : f32[8, 8]
  memory.phase {index = 1}
  %h = onnx.MatMul %x, %a : f32[8, 8]
  %y = onnx.MatMul %h, %b : f32[8, 8]
  memory.loss %y
  memory.phase {index = 3}
  %ga = onnx.MatMul %x, %y : f32[8, 8]
  %ta = collective.all_reduce %ga {over = "dp"} : f32[8, 8]
  %fa = onnx.Add %va, %ta : f32[8, 8]
  %va1 = memory.update %va, %fa : f32[8, 8]
  %na = onnx.Sub %a, %va1 : f32[8, 8]
  %a1 = memory.update %a, %na : f32[8, 8]
  %gb = onnx.MatMul %h, %y : f32[8, 8]
  %tb = collective.all_reduce %gb {over = "dp"} : f32[8, 8]
  %fb = onnx.Add %vb, %tb : f32[8, 8]
  %vb1 = memory.update %vb, %fb : f32[8, 8]
  %nb = onnx.Sub %b, %vb1 : f32[8, 8]
  %b1 = memory.update %b, %nb : f32[8, 8]
  memory.phase {index = 4}
  %z = onnx.MatMul %y, %c : f32[8, 8]
  onnx.return %z
}
