// DEFINE: %{classes} = weights=off-chip,sharded,min:16,min-sharded:64 activations=off-chip,sharded optimizer=off-chip,min:100 accumulators=off-chip,sharded,min:8,min-sharded:8
// RUN: opt-tool --pass='stream-memory{%{classes} place="pinned=on-chip","tiny.*=off-chip+sharded" trace}' %s 2>&1 > /dev/null | filecheck %s

// CHECK: warning: {{.*}}the location "off-chip" is ignored: the value is recomputed

// An override beats an annotation, and no minimum applies to it.
// CHECK: pinned: on-chip (its override)
// CHECK: tiny.scale: off-chip, sharded over all (its override)
// CHECK: annotated: on-chip (its annotation)

// A count equal to a minimum is large enough. Under the off-chip minimum, sharding goes too.
// CHECK: large: off-chip, sharded over all (the weight setting)
// CHECK: medium: off-chip (the weight setting; under the sharding minimum of 64)
// CHECK: small: on-chip (under the off-chip minimum of 16)
// CHECK: own: off-chip (the weight setting; its value differs on every replica)

// Accumulators have minima of their own. With accumulation a dual tensor takes their location, but
// the optimizer's minima.
// CHECK: sum: off-chip, sharded over all (the accumulator setting)
// CHECK: dual: off-chip (the accumulator setting; under the sharding minimum of 8192)
// CHECK: small_dual: on-chip (under the off-chip minimum of 100)
// CHECK: a: off-chip (the activation setting; activations are not sharded)
onnx.graph @precedence(%x: f32[8, 8]) attributes {accumulation = 2, mesh = {dp = 2}} {
  %pinned = memory.variable : f32[8, 8]
  %tiny.scale = memory.variable : f32[1]
  %annotated = memory.variable : f32[8, 8]
  %large = memory.variable : f32[8, 8]
  %medium = memory.variable : f32[16]
  %small = memory.variable : f32[15]
  %own = memory.variable {shared = "none"} : f32[8, 8]
  %sum = memory.variable {role = "accumulator"} : f32[8]
  %dual = memory.variable {role = "dual"} : f32[100]
  %small_dual = memory.variable {role = "dual"} : f32[99]
  %0 = memory.place %pinned {location = "off-chip"} : f32[8, 8]
  %1 = memory.place %annotated {location = "on-chip"} : f32[8, 8]
  %a = onnx.Sum %x, %0, %1, %large, %own : f32[8, 8]
  %2 = memory.place %a {location = "off-chip", recompute = true} : f32[8, 8]
  %y = onnx.Relu %2 : f32[8, 8]
  onnx.return %y
}
