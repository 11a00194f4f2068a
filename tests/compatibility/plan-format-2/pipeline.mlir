onnx.graph @decoder_stage0(%ids: i64[B, S], %past_key: f32[B, 1, P, 4], %past_value: f32[B, 1, P, 4]) attributes {divided = ["tp"], mesh = {tp = 2}, metadata = {producer_name = "meshwright", domain = "org.example", model_version = 3, doc_string = "A \"tiny\" decoder.\0A", props = {licence = "none"}, graph_doc_string = "One layer.", graph_props = {kind = "decoder"}}, split = {past_key = {axis = 1, over = "tp", ranges = [[[0, 1]], [[1, 2]]]}, past_value = {axis = 1, over = "tp", ranges = [[[0, 1]], [[1, 2]]]}, present_key = {axis = 1, over = "tp", ranges = [[[0, 1]], [[1, 2]]]}, present_value = {axis = 1, over = "tp", ranges = [[[0, 1]], [[1, 2]]]}}, stage = {model = "decoder", over = "pp", index = 0, count = 2, inputs = ["ids", "past_key", "past_value"], outputs = ["logits", "present_key", "present_value"]}} {
  %table = onnx.Constant take(file(f32, [24, 16], "decoder.onnx.data", 0), 0, [[tp[0, 12], tp[12, 24]]]) : f32[12, 16]
  %0 = onnx.Constant 0 : i64[] loc("embed")
  %1 = onnx.Constant 24 : i64[] loc("embed")
  %2 = onnx.Add %ids, %1 : i64[B, S] loc("embed")
  %3 = onnx.Less %ids, %0 : bool[B, S] loc("embed")
  %4 = onnx.Where %3, %2, %ids : i64[B, S] loc("embed")
  %5 = onnx.dims {values = [tp[0, 12]]} : i64[] loc("embed")
  %6 = onnx.dims {values = [tp[12, 24]]} : i64[] loc("embed")
  %7 = onnx.Less %4, %6 : bool[B, S] loc("embed")
  %8 = onnx.GreaterOrEqual %4, %5 : bool[B, S] loc("embed")
  %9 = onnx.And %8, %7 : bool[B, S] loc("embed")
  %10 = onnx.Less %4, %1 : bool[B, S] loc("embed")
  %11 = onnx.GreaterOrEqual %4, %0 : bool[B, S] loc("embed")
  %12 = onnx.And %11, %10 : bool[B, S] loc("embed")
  %13 = onnx.Where %12, %0, %ids : i64[B, S] loc("embed")
  %14 = onnx.Sub %4, %5 : i64[B, S] loc("embed")
  %15 = onnx.Where %9, %14, %13 : i64[B, S] loc("embed")
  %16 = onnx.Gather %table, %15 {axis = 0} : f32[B, S, 16] loc("embed")
  %17 = onnx.Constant [-1] : i64[1] loc("embed")
  %18 = onnx.Unsqueeze %9, %17 : bool[B, S, 1] loc("embed")
  %19 = onnx.Constant 0.0 : f32[] loc("embed")
  %x.partial = onnx.Where %18, %16, %19 : f32[B, S, 16] loc("embed")
  %x = collective.all_reduce %x.partial {over = "tp"} : f32[B, S, 16] loc("embed")
  %wq = onnx.Constant take(file(f32, [16, 24], "decoder.onnx.data", 1536), 1, [[tp[0, 12], tp[12, 24]]]) : f32[16, 12]
  %q = onnx.MatMul %x, %wq : f32[B, S, 12] loc("layers.0.q")
  %wk = onnx.Constant take(dense(f32, [16, 8], "0x8c2a43beead1893ed3032f3e061e4c3d1afcaf3e30c3843e8c4cd8bec28d3d3e1bba0a3e3d2542be7c6092be4b3cdebde336143e9b6e3d3ee46bdf3d704d9dbe69ab34be827adb3d003dfebdc104cb3ee54d1a3ed6f14abde97e81be7979713e642b15bc153fa43e6e9d90be9e48b33e2f734dbddadd9e3c2f65563e770de93cace4dcbe2b38bfbe3370c4be51ec963d975e5dbedafe253e88343bbe02c5b83d0479c43eead7c03d7be248be130e99bdb9aa87bee614083d84909a3ee5c67a3e7e1fe5bd7d9823bee80e253e4bed71be1f6a12be27ccd3befb26b13e175b823e79fed6beba6cdc3da6ee533e0f30463e76f2a33dfbbda93e006b72bedb0c26bd742d953ed971cbbdea533b3e682aa83e9fe4bebce99ebfbe0e2db83e6981abbe5407abbe6f41aa3ec88a64be91251cbefa99cf3ebb672d3e00510c3c6d5623be6ef8b2be1cd4d2bc73ae99bce34eb13ea9c4123e6b5a89be843fd4bc5781773e3a0f6f3efdd1aebef45aacbe1894243ef3b6bd3d53ba883e97106ebc678f18be32f41fbe26b02abeda5e37bdb066bc3ea77d093dbe0b54be534cbabe95586a3e3b368bbe3bceaebe5c5474bd0adab13edf7d09bdd2bd61bd9809803e7a7c8ebd9a24d83e6cd7ad3d3cf09d3e49a3353c033cacbeffb6cebe90df883e46c7c63d1dd505be23cca0bd049c68be6ab1383d7086043eeb8a71bdb817013eaa6cd43e"), 1, [[tp[0, 4], tp[4, 8]]]) : f32[16, 4]
  %k = onnx.MatMul %x, %wk : f32[B, S, 4] loc("layers.0.k")
  %wv = onnx.Constant take(dense(f32, [16, 8], "0xa22b833eba1b45be3d11963ec69dd53e97e255be71df4b3e0da69f3eba32353eedd947beadfc84be10f0a83d74c3c9bef7acadbe124a1bbec46c54be8b98823ed4136f3eacba813e675eb93df3c79f3d244328be55a51c3ef52abc3ecabd27bea1f9bebe5102453efa2848bee05e9b3e09779c3e6b6e9e3ec2ff0b3d4adc8c3ef4e7a73dbb469d3e8e9f553eb5d3893e7920ba3dae5dc9be2f3c95bec4a1bb3e7fdb1ebeec96d83e2907d53d5309213e8ec9c4bedc09d6bbb0f4c93e1771343dd589a73e2ec7f2bb1d5557bbeeefe93c1216d73e4bfe22bec513dc3d7ad377be480f973eaef333bd7949863e296b0a3cabe038be7471c23e22e280be43e985bdafd5c13eb0bc553eeaf6383d36d5ce3ed44935be2ecf513eb787273ebc96cabe60a3b03ee3f8b83db6d914beb30ecc3e8154853e647358becfa0ca3e0b018b3ea034093e9c664a3e3020bcbe7af50ebe61b7763edd3c89beaaf8803eb3ed8c3dee987abef48391bef99cfabd476d20bed3e106be12c82c3e768acbbe12de97be0745c8bce6cf573e0f725f3eebd772be12e228be5a3b363ee494db3eea9d923ec7f23cbe737bbd3e4d4fc33dc5bc33bec0c3bd3d154ec63ea6bd983e6749a83e3d94963ed29e233eebb374be910ba83d98fa91bd172747be88c0363eeecc3cbec013b7be13d3b93d3324bbbd51c7f83d4814bfbda883b53e41986bbe5e8c6a3e"), 1, [[tp[0, 4], tp[4, 8]]]) : f32[16, 4]
  %v = onnx.MatMul %x, %wv : f32[B, S, 4] loc("layers.0.v")
  %q_rows = onnx.Reshape %q : f32[B, S, 3, 4] loc("Reshape")
  %q_heads = onnx.Transpose %q_rows {perm = [0, 2, 1, 3]} : f32[B, 3, S, 4] loc("Transpose")
  %k_rows = onnx.Reshape %k : f32[B, S, 1, 4] loc("Reshape_1")
  %k_heads = onnx.Transpose %k_rows {perm = [0, 2, 1, 3]} : f32[B, 1, S, 4] loc("Transpose_1")
  %v_rows = onnx.Reshape %v : f32[B, S, 1, 4] loc("Reshape_2")
  %v_heads = onnx.Transpose %v_rows {perm = [0, 2, 1, 3]} : f32[B, 1, S, 4] loc("Transpose_2")
  %heads, %present_key, %present_value = onnx.Attention %q_heads, %k_heads, %v_heads, none, %past_key, %past_value {is_causal = 1} : f32[B, 3, S, 4], f32[B, 1, P + S, 4], f32[B, 1, P + S, 4] loc("Attention")
  %rows = onnx.Transpose %heads {perm = [0, 2, 1, 3]} : f32[B, S, 3, 4] loc("Transpose_3")
  %a = onnx.Reshape %rows : f32[B, S, 12] loc("Reshape_3")
  %wo = onnx.Constant take(file(f32, [24, 16], "decoder.onnx.data", 3072), 0, [[tp[0, 12], tp[12, 24]]]) : f32[12, 16]
  %o.partial = onnx.MatMul %a, %wo : f32[B, S, 16] loc("layers.0.o")
  %o = collective.all_reduce %o.partial {over = "tp"} : f32[B, S, 16] loc("layers.0.o")
  %"/add/output_0" = onnx.Add %x, %o : f32[B, S, 16] loc("Add")
  onnx.return %present_key : f32[B, 1, "P + S", 4], %present_value : f32[B, 1, "P + S", 4], %"/add/output_0"
}
onnx.graph @decoder_stage1(%"/add/output_0": f32[B, S, 16]) attributes {divided = ["tp"], mesh = {tp = 2}, metadata = {producer_name = "meshwright", domain = "org.example", model_version = 3, doc_string = "A \"tiny\" decoder.\0A", props = {licence = "none"}, graph_doc_string = "One layer.", graph_props = {kind = "decoder"}}, stage = {model = "decoder", over = "pp", index = 1, count = 2}} {
  %table = onnx.Constant take(file(f32, [24, 16], "decoder.onnx.data", 0), 0, [[tp[0, 12], tp[12, 24]]]) : f32[12, 16]
  %up = onnx.Constant take(transpose(file(f32, [32, 16], "decoder.onnx.data", 4608), [1, 0]), 1, [[tp[0, 16], tp[16, 32]]]) : f32[16, 16] loc("Transpose_4")
  %h = onnx.MatMul %"/add/output_0", %up : f32[B, S, 16] loc("layers.0.up")
  %g = onnx.Tanh %h : f32[B, S, 16] loc("Tanh")
  %down = onnx.Constant take(file(f32, [32, 16], "decoder.onnx.data", 6656), 0, [[tp[0, 16], tp[16, 32]]]) : f32[16, 16]
  %d.partial = onnx.MatMul %g, %down : f32[B, S, 16] loc("layers.0.down")
  %d = collective.all_reduce %d.partial {over = "tp"} : f32[B, S, 16] loc("layers.0.down")
  %head = onnx.Transpose %table {perm = [1, 0]} : f32[16, 12] loc("Transpose_5")
  %logits = onnx.MatMul %d, %head : f32[B, S, 12] loc("head")
  %0 = collective.all_gather %logits {axis = 2, over = "tp"} : f32[B, S, 24] loc("head")
  onnx.return %0 as "logits"
}
// weights "decoder.onnx.data" have fingerprint fa952030d765a5a2
