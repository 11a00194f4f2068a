// RUN: opt-tool --split-input-file --verify-diagnostics %s

onnx.graph @not_loaded(%x: f32[8]) {
  %b = memory.buffer {name = "w", value = random(f32, [8], 1)} : remote<f32[8]>
  // expected-error @+1 {{%b is in remote memory; memory.load it first}}
  %y = onnx.Add %x, %b : f32[8]
  onnx.return %x
}

// -----

onnx.graph @room_is_not_a_value(%x: f32[8]) {
  %room = memory.init : f32[8]
  // expected-error @+1 {{is read before anything is loaded into it}}
  %y = onnx.Add %x, %room : f32[8]
  onnx.return %x
}

// -----

onnx.graph @overwritten_by_a_load(%x: f32[8]) {
  %b = memory.buffer {name = "w", value = random(f32, [8], 1)} : remote<f32[8]>
  %w = memory.load %b : f32[8]
  %again = memory.load %b, %w : f32[8]
  // expected-error @+1 {{%w was overwritten by a load of w}}
  %y = onnx.Add %x, %w : f32[8]
  onnx.return %x
}

// -----

onnx.graph @never_stored(%x: f32[8]) {
  %b = memory.buffer {name = "h", role = "activation"} : remote<f32[8]>
  // expected-error @+1 {{nothing was stored in h above}}
  %w = memory.load %b : f32[8]
  onnx.return %x
}

// -----

onnx.graph @old_version(%x: f32[8]) {
  %w = memory.variable : f32[8]
  %w1 = memory.update %w, %x : f32[8]
  // expected-error @+1 {{%w is stale: w was updated above}}
  %y = onnx.Add %x, %w : f32[8]
  onnx.return %x
}

// -----

onnx.graph @old_gathered_copy(%x: f32[8]) attributes {mesh = {dp = 2}} {
  %w = memory.variable : f32[8]
  %all = memory.gather %w : f32[16]
  %w1 = memory.update %w, %x : f32[8]
  // expected-error @+1 {{gather it again}}
  %y = onnx.Relu %all : f32[16]
  onnx.return %x
}

// -----

onnx.graph @load_misses_an_update(%x: f32[8]) {
  %b = memory.buffer {name = "w", value = random(f32, [8], 1)} : remote<f32[8]>
  %w = memory.load %b : f32[8]
  %w1 = memory.update %w, %x : f32[8]
  // expected-error @+1 {{w was updated above but not stored}}
  %again = memory.load %b : f32[8]
  onnx.return %x
}

// -----

onnx.graph @load_ignores_a_store(%x: f32[8]) {
  %b = memory.buffer {name = "w", value = random(f32, [8], 1)} : remote<f32[8]>
  %w = memory.load %b : f32[8]
  %w1 = memory.update %w, %x : f32[8]
  %b1 = memory.store %b, %w1 : remote<f32[8]>
  // expected-error @+1 {{%b is stale: w was stored above; use %b1}}
  %again = memory.load %b : f32[8]
  onnx.return %x
}

// -----

onnx.graph @update_is_lost(%x: f32[8]) {
  %b = memory.buffer {name = "w", value = random(f32, [8], 1)} : remote<f32[8]>
  %w = memory.load %b : f32[8]
  // expected-error @+1 {{the new value of w is lost}}
  %w1 = memory.update %w, %x : f32[8]
  memory.context {name = "download"}
  %b1 = memory.store %b, %w1 : remote<f32[8]>
  onnx.return %x
}

// -----

onnx.graph @producer_after_its_reader(%x: f32[8]) {
  %b = memory.buffer {name = "w", value = random(f32, [8], 1)} : remote<f32[8]>
  memory.phase {index = 2}
  %w = memory.load %b : f32[8]
  // expected-error @+1 {{main 1 cannot follow main 2}}
  memory.phase {index = 1}
  %y = onnx.Add %x, %w : f32[8]
  onnx.return %x
}

// -----

onnx.graph @phase_outside_main(%x: f32[8]) {
  memory.context {name = "accumulate"}
  // expected-error @+1 {{only the main context has phases}}
  memory.phase {index = 0}
  onnx.return %x
}

// -----

onnx.graph @wrong_type(%x: f32[8]) {
  %b = memory.buffer {name = "w", value = random(f32, [8], 1)} : remote<f32[8]>
  // expected-error @+1 {{expected f32[8]}}
  %w = memory.load %b : f32[4]
  onnx.return %x
}

// -----

onnx.graph @wrong_shard_size(%x: f32[8]) attributes {mesh = {dp = 2}} {
  // expected-error @+1 {{has shards of 10 elements}}
  %y = memory.gather %x : f32[5, 4]
  onnx.return %x
}

// -----

onnx.graph @groups_must_divide(%x: f32[8]) attributes {mesh = {dp = 2}} {
  // expected-error @+1 {{groups of 3 do not divide 2 ranks}}
  %y = collective.all_reduce %x {over = "dp", group = "consecutive:3"} : f32[8]
  onnx.return %x
}
