onnx.graph @attention(%q: f32[1, 2, 4, 4], %k: f32[1, 2, 4, 4], %v: f32[1, 2, 4, 4]) attributes {divided = ["cp"], mesh = {cp = 2}} {
  %0 = collective.slice %v {axis = 1, over = "cp"} : f32[1, 1, 4, 4]
  %1 = collective.slice %k {axis = 1, over = "cp"} : f32[1, 1, 4, 4]
  %2 = collective.slice %q {axis = 1, over = "cp"} : f32[1, 1, 4, 4]
  %y = onnx.Attention %2, %1, %0 {scale = 1.0} : f32[1, 1, 4, 4]
  %3 = collective.all_to_all %y {concat_axis = 1, over = "cp", split_axis = 2} : f32[1, 2, 2, 4]
  %4 = collective.all_gather %3 {axis = 2, over = "cp"} : f32[1, 2, 4, 4]
  onnx.return %4 as "y"
}
