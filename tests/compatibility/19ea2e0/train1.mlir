onnx.graph @step(%input: f32[8, 4], %target: f32[8, 2], %lr_scale: f32[]) attributes {memory = {peak = 1444, activations = 904, weights = 452, resident = 452, moved = 0, shapes = {}}} {
  %"0.weight" = memory.variable {name = "0.weight", role = "weight", value = dense(f32, [5, 4], [-0.00374341, 0.2682218, -0.41152257, -0.3679695, -0.19257718, 0.13407868, -0.00990659, 0.39644474, -0.044372022, 0.13230628, -0.15110654, -0.098282695, -0.47767425, -0.33114105, -0.20611155, 0.018521786, 0.1976676, 0.3000114, -0.33897054, -0.21773142])} : f32[5, 4] loc("module.0/t")
  %"0.bias" = memory.variable {name = "0.bias", role = "weight", value = dense(f32, [5], [0.18160856, 0.41519397, -0.10290009, 0.37415588, -0.08059168])} : f32[5] loc("module.0/t")
  %"2.weight" = memory.variable {name = "2.weight", role = "weight", value = dense(f32, [2, 5], [0.047321502, 0.40494126, -0.4148668, -0.28153792, -0.11321894, -0.17432384, 0.3863929, -0.28987476, -0.20586711, -0.3124415])} : f32[2, 5] loc("module.0/t")
  %"2.bias" = memory.variable {name = "2.bias", role = "weight", value = dense(f32, [2], [-0.4188428, -0.26105666])} : f32[2] loc("module.0/t")
  %step = memory.variable {name = "step", role = "optimizer", value = dense(f64, [], 0.0)} : f64[] loc("module.0/t")
  %"0.weight.exp_avg" = memory.variable {name = "0.weight.exp_avg", role = "optimizer"} : f32[5, 4] loc("module.0/t")
  %"0.weight.exp_avg_sq" = memory.variable {name = "0.weight.exp_avg_sq", role = "optimizer"} : f32[5, 4] loc("module.0/t")
  %"0.bias.exp_avg" = memory.variable {name = "0.bias.exp_avg", role = "optimizer"} : f32[5] loc("module.0/t")
  %"0.bias.exp_avg_sq" = memory.variable {name = "0.bias.exp_avg_sq", role = "optimizer"} : f32[5] loc("module.0/t")
  %"2.weight.exp_avg" = memory.variable {name = "2.weight.exp_avg", role = "optimizer"} : f32[2, 5] loc("module.0/t")
  %"2.weight.exp_avg_sq" = memory.variable {name = "2.weight.exp_avg_sq", role = "optimizer"} : f32[2, 5] loc("module.0/t")
  %"2.bias.exp_avg" = memory.variable {name = "2.bias.exp_avg", role = "optimizer"} : f32[2] loc("module.0/t")
  %"2.bias.exp_avg_sq" = memory.variable {name = "2.bias.exp_avg_sq", role = "optimizer"} : f32[2] loc("module.0/t")
  %0 = onnx.Constant [0, 1] : i64[2] loc("mse_loss")
  %ones_like = onnx.Constant 1.0 : f32[] loc("ones_like")
  %1 = onnx.Constant 16.0 : f32[] loc("mse_loss_backward")
  %2 = onnx.Constant 2.0 : f32[] loc("mse_loss_backward")
  %3 = onnx.Constant [0] : i64[1] loc("sum_1")
  %4 = onnx.Constant 0.01 : f64[]
  %5 = onnx.Constant 1.0 : f64[]
  %6 = onnx.Constant 0.9 : f32[]
  %7 = onnx.Constant 0.1 : f32[]
  %8 = onnx.Constant 0.9 : f64[]
  %9 = onnx.Constant 0.999 : f32[]
  %10 = onnx.Constant 0.001 : f32[]
  %11 = onnx.Constant 0.999 : f64[]
  %12 = onnx.Constant 1.0e-08 : f32[]
  memory.phase {index = 0}
  %t = onnx.Transpose %"0.weight" {perm = [1, 0]} : f32[4, 5] loc("module.0/t")
  %13 = onnx.MatMul %input, %t : f32[8, 5] loc("module.0/addmm")
  memory.phase {index = 1}
  %addmm = onnx.Add %13, %"0.bias" : f32[8, 5] loc("module.0/addmm")
  %tanh = onnx.Tanh %addmm : f32[8, 5] loc("module.1/tanh")
  %t_1 = onnx.Transpose %"2.weight" {perm = [1, 0]} : f32[5, 2] loc("module.2/t_1")
  %14 = onnx.MatMul %tanh, %t_1 : f32[8, 2] loc("module.2/addmm_1")
  %addmm_1 = onnx.Add %14, %"2.bias" : f32[8, 2] loc("module.2/addmm_1")
  %15 = onnx.Sub %addmm_1, %target : f32[8, 2] loc("mse_loss")
  %16 = onnx.Mul %15, %15 : f32[8, 2] loc("mse_loss")
  %mse_loss = onnx.ReduceMean %16, %0 {keepdims = 0} : f32[] loc("mse_loss")
  %17 = onnx.Div %ones_like, %1 : f32[] loc("mse_loss_backward")
  %18 = onnx.Mul %17, %2 : f32[] loc("mse_loss_backward")
  %mse_loss_backward = onnx.Mul %15, %18 : f32[8, 2] loc("mse_loss_backward")
  %t_2 = onnx.Transpose %t_1 {perm = [1, 0]} : f32[2, 5] loc("t_2")
  %mm = onnx.MatMul %mse_loss_backward, %t_2 : f32[8, 5] loc("mm")
  %t_3 = onnx.Transpose %mse_loss_backward {perm = [1, 0]} : f32[2, 8] loc("t_3")
  %mm_1 = onnx.MatMul %t_3, %tanh : f32[2, 5] loc("mm_1")
  %sum_1 = onnx.ReduceSum %mse_loss_backward, %3 {keepdims = 1} : f32[1, 2] loc("sum_1")
  %19 = onnx.Mul %tanh, %tanh : f32[8, 5] loc("tanh_backward")
  %20 = onnx.Sub %ones_like, %19 : f32[8, 5] loc("tanh_backward")
  %tanh_backward = onnx.Mul %mm, %20 : f32[8, 5] loc("tanh_backward")
  %t_6 = onnx.Transpose %tanh_backward {perm = [1, 0]} : f32[5, 8] loc("t_6")
  %sum_2 = onnx.ReduceSum %tanh_backward, %3 {keepdims = 1} : f32[1, 5] loc("sum_2")
  %21 = onnx.Add %step, %5 : f64[]
  %22 = memory.update %step, %21 : f64[]
  %view_1 = onnx.Reshape %sum_2 : f32[5] loc("view_1")
  %23 = onnx.Mul %"0.bias.exp_avg", %6 : f32[5]
  %24 = onnx.Mul %view_1, %7 : f32[5]
  %25 = onnx.Add %23, %24 : f32[5]
  %26 = memory.update %"0.bias.exp_avg", %25 : f32[5]
  %27 = onnx.Mul %view_1, %view_1 : f32[5]
  %28 = onnx.Mul %"0.bias.exp_avg_sq", %9 : f32[5]
  %29 = onnx.Mul %27, %10 : f32[5]
  %30 = onnx.Add %28, %29 : f32[5]
  %31 = memory.update %"0.bias.exp_avg_sq", %30 : f32[5]
  %32 = onnx.Cast %lr_scale {to = f64} : f64[]
  %33 = onnx.Mul %32, %4 : f64[]
  %34 = onnx.Mul %33, %4 : f64[]
  %35 = onnx.Sub %5, %34 : f64[]
  %36 = onnx.Cast %35 {to = f32} : f32[]
  %37 = onnx.Pow %8, %22 : f64[]
  %38 = onnx.Sub %5, %37 : f64[]
  %39 = onnx.Pow %11, %22 : f64[]
  %40 = onnx.Sub %5, %39 : f64[]
  %41 = onnx.Sqrt %40 : f64[]
  %42 = onnx.Cast %41 {to = f32} : f32[]
  %43 = onnx.Div %33, %38 : f64[]
  %44 = onnx.Cast %43 {to = f32} : f32[]
  %45 = onnx.Mul %"0.bias", %36 : f32[5]
  %46 = onnx.Sqrt %31 : f32[5]
  %47 = onnx.Div %46, %42 : f32[5]
  %48 = onnx.Add %47, %12 : f32[5]
  %49 = onnx.Div %26, %48 : f32[5]
  %50 = onnx.Mul %49, %44 : f32[5]
  %51 = onnx.Sub %45, %50 : f32[5]
  %52 = memory.update %"0.bias", %51 : f32[5]
  %t_4 = onnx.Transpose %mm_1 {perm = [1, 0]} : f32[5, 2] loc("t_4")
  %t_5 = onnx.Transpose %t_4 {perm = [1, 0]} : f32[2, 5] loc("t_5")
  %53 = onnx.Mul %"2.weight.exp_avg", %6 : f32[2, 5]
  %54 = onnx.Mul %t_5, %7 : f32[2, 5]
  %55 = onnx.Add %53, %54 : f32[2, 5]
  %56 = memory.update %"2.weight.exp_avg", %55 : f32[2, 5]
  %57 = onnx.Mul %t_5, %t_5 : f32[2, 5]
  %58 = onnx.Mul %"2.weight.exp_avg_sq", %9 : f32[2, 5]
  %59 = onnx.Mul %57, %10 : f32[2, 5]
  %60 = onnx.Add %58, %59 : f32[2, 5]
  %61 = memory.update %"2.weight.exp_avg_sq", %60 : f32[2, 5]
  %62 = onnx.Mul %"2.weight", %36 : f32[2, 5]
  %63 = onnx.Sqrt %61 : f32[2, 5]
  %64 = onnx.Div %63, %42 : f32[2, 5]
  %65 = onnx.Add %64, %12 : f32[2, 5]
  %66 = onnx.Div %56, %65 : f32[2, 5]
  %67 = onnx.Mul %66, %44 : f32[2, 5]
  %68 = onnx.Sub %62, %67 : f32[2, 5]
  %69 = memory.update %"2.weight", %68 : f32[2, 5]
  %view = onnx.Reshape %sum_1 : f32[2] loc("view")
  %70 = onnx.Mul %"2.bias.exp_avg", %6 : f32[2]
  %71 = onnx.Mul %view, %7 : f32[2]
  %72 = onnx.Add %70, %71 : f32[2]
  %73 = memory.update %"2.bias.exp_avg", %72 : f32[2]
  %74 = onnx.Mul %view, %view : f32[2]
  %75 = onnx.Mul %"2.bias.exp_avg_sq", %9 : f32[2]
  %76 = onnx.Mul %74, %10 : f32[2]
  %77 = onnx.Add %75, %76 : f32[2]
  %78 = memory.update %"2.bias.exp_avg_sq", %77 : f32[2]
  %79 = onnx.Mul %"2.bias", %36 : f32[2]
  %80 = onnx.Sqrt %78 : f32[2]
  %81 = onnx.Div %80, %42 : f32[2]
  %82 = onnx.Add %81, %12 : f32[2]
  %83 = onnx.Div %73, %82 : f32[2]
  %84 = onnx.Mul %83, %44 : f32[2]
  %85 = onnx.Sub %79, %84 : f32[2]
  %86 = memory.update %"2.bias", %85 : f32[2]
  memory.phase {index = 2}
  %mm_2 = onnx.MatMul %t_6, %input : f32[5, 4] loc("mm_2")
  %t_7 = onnx.Transpose %mm_2 {perm = [1, 0]} : f32[4, 5] loc("t_7")
  %t_8 = onnx.Transpose %t_7 {perm = [1, 0]} : f32[5, 4] loc("t_8")
  %87 = onnx.Mul %"0.weight.exp_avg", %6 : f32[5, 4]
  %88 = onnx.Mul %t_8, %7 : f32[5, 4]
  %89 = onnx.Add %87, %88 : f32[5, 4]
  %90 = memory.update %"0.weight.exp_avg", %89 : f32[5, 4]
  %91 = onnx.Mul %t_8, %t_8 : f32[5, 4]
  %92 = onnx.Mul %"0.weight.exp_avg_sq", %9 : f32[5, 4]
  %93 = onnx.Mul %91, %10 : f32[5, 4]
  %94 = onnx.Add %92, %93 : f32[5, 4]
  %95 = memory.update %"0.weight.exp_avg_sq", %94 : f32[5, 4]
  %96 = onnx.Mul %"0.weight", %36 : f32[5, 4]
  %97 = onnx.Sqrt %95 : f32[5, 4]
  %98 = onnx.Div %97, %42 : f32[5, 4]
  %99 = onnx.Add %98, %12 : f32[5, 4]
  %100 = onnx.Div %90, %99 : f32[5, 4]
  %101 = onnx.Mul %100, %44 : f32[5, 4]
  %102 = onnx.Sub %96, %101 : f32[5, 4]
  %103 = memory.update %"0.weight", %102 : f32[5, 4]
  onnx.return %mse_loss as "loss"
}
