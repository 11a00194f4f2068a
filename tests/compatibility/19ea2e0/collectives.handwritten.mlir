onnx.graph @collectives(%x: f32[4, 8]) attributes {mesh = {tp = 4}} {
  %part = collective.slice %x {over = "tp", axis = 1} : f32[4, 2]
  %sum = collective.all_reduce %part {over = "tp"} : f32[4, 2]
  %most = collective.all_reduce %part {over = "tp", group = "consecutive:2", reduce = "max"} : f32[4, 2]
  %mean = collective.all_reduce %most {over = "tp", group = "orthogonal:2", reduce = "avg"} : f32[4, 2]
  %second = collective.broadcast %part {over = "tp", root = 1} : f32[4, 2]
  %row = collective.reduce_scatter %part {over = "tp", axis = 0} : f32[1, 2]
  %rows = collective.all_gather %row {over = "tp", axis = 0} : f32[4, 2]
  %swapped = collective.all_to_all %part {over = "tp", split_axis = 0, concat_axis = 1} : f32[1, 8]
  %whole = collective.all_gather %swapped {over = "tp", axis = 0} : f32[4, 8]
  onnx.return %sum, %mean, %second, %rows, %whole
}
