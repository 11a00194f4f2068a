onnx.graph @attention(%q: f32[1, 2, 4, 4], %k: f32[1, 2, 4, 4], %v: f32[1, 2, 4, 4]) attributes {divided = ["cp"], mesh = {cp = 2}} {
  %0 = collective.slice %v {axis = 2, over = "cp"} : f32[1, 2, 2, 4]
  %1 = collective.slice %k {axis = 2, over = "cp"} : f32[1, 2, 2, 4]
  %2 = collective.slice %q {axis = 2, over = "cp"} : f32[1, 2, 2, 4]
  %y = onnx.custom "trt::Attention" %2, %1, %0 {nb_rank = 2, scale = 1.0} : f32[1, 2, 2, 4]
  %3 = collective.all_gather %y {axis = 2, over = "cp"} : f32[1, 2, 4, 4]
  onnx.return %3 as "y"
}
