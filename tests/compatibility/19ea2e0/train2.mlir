onnx.graph @step(%input: f32[2, 4], %target: f32[2, 2], %lr_scale: f32[]) attributes {accumulation = 2, memory = {peak = 968, activations = 428, weights = 480, resident = 304, moved = 352, shapes = {}}, mesh = {dp = 2}, split = {input = {axis = 0, over = "dp", ranges = [[[0, 2]], [[2, 4]]]}, target = {axis = 0, over = "dp", ranges = [[[0, 2]], [[2, 4]]]}}} {
  %"0.weight" = memory.variable {name = "0.weight", role = "weight", value = dense(f32, [5, 4], [-0.00374341, 0.2682218, -0.41152257, -0.3679695, -0.19257718, 0.13407868, -0.00990659, 0.39644474, -0.044372022, 0.13230628, -0.15110654, -0.098282695, -0.47767425, -0.33114105, -0.20611155, 0.018521786, 0.1976676, 0.3000114, -0.33897054, -0.21773142])} : f32[5, 4] loc("module.0/t")
  %"0.bias" = memory.variable {name = "0.bias", role = "weight", value = dense(f32, [5], [0.18160856, 0.41519397, -0.10290009, 0.37415588, -0.08059168])} : f32[5] loc("module.0/t")
  %"2.weight" = memory.variable {name = "2.weight", role = "weight", value = dense(f32, [2, 5], [0.047321502, 0.40494126, -0.4148668, -0.28153792, -0.11321894, -0.17432384, 0.3863929, -0.28987476, -0.20586711, -0.3124415])} : f32[2, 5] loc("module.0/t")
  %"2.bias" = memory.variable {name = "2.bias", role = "weight", value = dense(f32, [2], [-0.4188428, -0.26105666])} : f32[2] loc("module.0/t")
  %"0.weight.grad" = memory.variable {name = "0.weight.grad", role = "accumulator"} : f32[5, 4] loc("module.0/t")
  %"0.bias.grad" = memory.variable {name = "0.bias.grad", role = "accumulator"} : f32[5] loc("module.0/t")
  %"2.weight.grad" = memory.variable {name = "2.weight.grad", role = "accumulator"} : f32[2, 5] loc("module.0/t")
  %"2.bias.grad" = memory.variable {name = "2.bias.grad", role = "accumulator"} : f32[2] loc("module.0/t")
  %step = memory.variable {name = "step", role = "optimizer", value = dense(f64, [], 0.0)} : f64[] loc("module.0/t")
  %0 = onnx.Constant [0, 1] : i64[2] loc("mse_loss")
  %ones_like = onnx.Constant 1.0 : f32[] loc("ones_like")
  %1 = onnx.Constant 4.0 : f32[] loc("mse_loss_backward")
  %2 = onnx.Constant 2.0 : f32[] loc("mse_loss_backward")
  %3 = onnx.Constant [0] : i64[1] loc("sum_1")
  %4 = onnx.Constant 1.0e-06 : f32[]
  %5 = onnx.Constant 0.01 : f64[]
  %6 = onnx.Constant 1.0 : f64[]
  %7 = onnx.Constant 0.9 : f32[]
  %8 = onnx.Constant 0.1 : f32[]
  %9 = onnx.Constant 0.9 : f64[]
  %10 = onnx.Constant 0.999 : f32[]
  %11 = onnx.Constant 0.001 : f32[]
  %12 = onnx.Constant 0.999 : f64[]
  %13 = onnx.Constant 1.0e-08 : f32[]
  %14 = onnx.Constant 0.0 : f32[]
  %"0.weight.exp_avg.buffer" = memory.buffer {name = "0.weight.exp_avg", over = "dp", role = "optimizer", shape = [5, 4], sharded = "all"} : remote<f32[10]>
  %"0.weight.exp_avg_sq.buffer" = memory.buffer {name = "0.weight.exp_avg_sq", over = "dp", role = "optimizer", shape = [5, 4], sharded = "all"} : remote<f32[10]>
  %"0.bias.exp_avg.buffer" = memory.buffer {name = "0.bias.exp_avg", role = "optimizer"} : remote<f32[5]>
  %"0.bias.exp_avg_sq.buffer" = memory.buffer {name = "0.bias.exp_avg_sq", role = "optimizer"} : remote<f32[5]>
  %"2.weight.exp_avg.buffer" = memory.buffer {name = "2.weight.exp_avg", over = "dp", role = "optimizer", shape = [2, 5], sharded = "all"} : remote<f32[5]>
  %"2.weight.exp_avg_sq.buffer" = memory.buffer {name = "2.weight.exp_avg_sq", over = "dp", role = "optimizer", shape = [2, 5], sharded = "all"} : remote<f32[5]>
  %"2.bias.exp_avg.buffer" = memory.buffer {name = "2.bias.exp_avg", role = "optimizer"} : remote<f32[2]>
  %"2.bias.exp_avg_sq.buffer" = memory.buffer {name = "2.bias.exp_avg_sq", role = "optimizer"} : remote<f32[2]>
  memory.context {name = "main"}
  %t = onnx.Transpose %"0.weight" {perm = [1, 0]} : f32[4, 5] loc("module.0/t")
  %15 = onnx.MatMul %input, %t : f32[2, 5] loc("module.0/addmm")
  %addmm = onnx.Add %15, %"0.bias" : f32[2, 5] loc("module.0/addmm")
  %tanh = onnx.Tanh %addmm : f32[2, 5] loc("module.1/tanh")
  %t_1 = onnx.Transpose %"2.weight" {perm = [1, 0]} : f32[5, 2] loc("module.2/t_1")
  %16 = onnx.MatMul %tanh, %t_1 : f32[2, 2] loc("module.2/addmm_1")
  %addmm_1 = onnx.Add %16, %"2.bias" : f32[2, 2] loc("module.2/addmm_1")
  %17 = onnx.Sub %addmm_1, %target : f32[2, 2] loc("mse_loss")
  %18 = onnx.Mul %17, %17 : f32[2, 2] loc("mse_loss")
  %mse_loss = onnx.ReduceMean %18, %0 {keepdims = 0} : f32[] loc("mse_loss")
  memory.context {name = "main", part = 1}
  %19 = onnx.Div %ones_like, %1 : f32[] loc("mse_loss_backward")
  %20 = onnx.Mul %19, %2 : f32[] loc("mse_loss_backward")
  %mse_loss_backward = onnx.Mul %17, %20 : f32[2, 2] loc("mse_loss_backward")
  %t_1_1 = onnx.Transpose %"2.weight" {perm = [1, 0]} : f32[5, 2] loc("module.2/t_1")
  %t_2 = onnx.Transpose %t_1_1 {perm = [1, 0]} : f32[2, 5] loc("t_2")
  %mm = onnx.MatMul %mse_loss_backward, %t_2 : f32[2, 5] loc("mm")
  %t_3 = onnx.Transpose %mse_loss_backward {perm = [1, 0]} : f32[2, 2] loc("t_3")
  %mm_1 = onnx.MatMul %t_3, %tanh : f32[2, 5] loc("mm_1")
  %t_4 = onnx.Transpose %mm_1 {perm = [1, 0]} : f32[5, 2] loc("t_4")
  %sum_1 = onnx.ReduceSum %mse_loss_backward, %3 {keepdims = 1} : f32[1, 2] loc("sum_1")
  %view = onnx.Reshape %sum_1 : f32[2] loc("view")
  %t_5 = onnx.Transpose %t_4 {perm = [1, 0]} : f32[2, 5] loc("t_5")
  %21 = onnx.Mul %tanh, %tanh : f32[2, 5] loc("tanh_backward")
  %22 = onnx.Sub %ones_like, %21 : f32[2, 5] loc("tanh_backward")
  %tanh_backward = onnx.Mul %mm, %22 : f32[2, 5] loc("tanh_backward")
  %t_6 = onnx.Transpose %tanh_backward {perm = [1, 0]} : f32[5, 2] loc("t_6")
  %mm_2 = onnx.MatMul %t_6, %input : f32[5, 4] loc("mm_2")
  %t_7 = onnx.Transpose %mm_2 {perm = [1, 0]} : f32[4, 5] loc("t_7")
  %sum_2 = onnx.ReduceSum %tanh_backward, %3 {keepdims = 1} : f32[1, 5] loc("sum_2")
  %view_1 = onnx.Reshape %sum_2 : f32[5] loc("view_1")
  %t_8 = onnx.Transpose %t_7 {perm = [1, 0]} : f32[5, 4] loc("t_8")
  %23 = collective.all_reduce %mse_loss {over = "dp", reduce = "avg"} : f32[]
  %24 = collective.all_reduce %t_8 {over = "dp", reduce = "avg"} : f32[5, 4]
  %25 = onnx.Add %"0.weight.grad", %24 : f32[5, 4]
  %26 = memory.update %"0.weight.grad", %25 : f32[5, 4]
  %27 = collective.all_reduce %view_1 {over = "dp", reduce = "avg"} : f32[5]
  %28 = onnx.Add %"0.bias.grad", %27 : f32[5]
  %29 = memory.update %"0.bias.grad", %28 : f32[5]
  %30 = collective.all_reduce %t_5 {over = "dp", reduce = "avg"} : f32[2, 5]
  %31 = onnx.Add %"2.weight.grad", %30 : f32[2, 5]
  %32 = memory.update %"2.weight.grad", %31 : f32[2, 5]
  %33 = collective.all_reduce %view {over = "dp", reduce = "avg"} : f32[2]
  %34 = onnx.Add %"2.bias.grad", %33 : f32[2]
  %35 = memory.update %"2.bias.grad", %34 : f32[2]
  memory.context {name = "accumulate"}
  %36 = memory.shard %26 {over = "dp"} : f32[10]
  %37 = onnx.Div %36, %2 : f32[10]
  %38 = onnx.Div %29, %2 : f32[5]
  %39 = memory.shard %32 {over = "dp"} : f32[5]
  %40 = onnx.Div %39, %2 : f32[5]
  %41 = onnx.Div %35, %2 : f32[2]
  %42 = onnx.ReduceSumSquare %37 {keepdims = 0} : f32[]
  %43 = onnx.ReduceSumSquare %38 {keepdims = 0} : f32[]
  %44 = onnx.ReduceSumSquare %40 {keepdims = 0} : f32[]
  %45 = onnx.ReduceSumSquare %41 {keepdims = 0} : f32[]
  %46 = onnx.Sum %42, %44 : f32[]
  %47 = collective.all_reduce %46 {over = "dp"} : f32[]
  %48 = onnx.Sum %47, %43, %45 : f32[]
  %49 = onnx.Sqrt %48 : f32[]
  %50 = onnx.Add %49, %4 : f32[]
  %51 = onnx.Div %ones_like, %50 : f32[]
  %52 = onnx.Min %51, %ones_like : f32[]
  %53 = onnx.Mul %37, %52 : f32[10]
  %54 = onnx.Mul %38, %52 : f32[5]
  %55 = onnx.Mul %40, %52 : f32[5]
  %56 = onnx.Mul %41, %52 : f32[2]
  %57 = onnx.Cast %lr_scale {to = f64} : f64[]
  %58 = onnx.Mul %57, %5 : f64[]
  %59 = onnx.Mul %58, %5 : f64[]
  %60 = onnx.Sub %6, %59 : f64[]
  %61 = onnx.Cast %60 {to = f32} : f32[]
  %62 = memory.shard %"0.weight" {over = "dp"} : f32[10]
  %63 = onnx.Mul %62, %61 : f32[10]
  %64 = onnx.Add %step, %6 : f64[]
  %65 = memory.update %step, %64 : f64[]
  %66 = onnx.Mul %53, %53 : f32[10]
  %67 = memory.init : f32[10]
  %"0.weight.exp_avg" = memory.load %"0.weight.exp_avg.buffer", %67 : f32[10]
  %68 = onnx.Mul %"0.weight.exp_avg", %7 : f32[10]
  %69 = onnx.Mul %53, %8 : f32[10]
  %70 = onnx.Add %68, %69 : f32[10]
  %71 = memory.update %"0.weight.exp_avg", %70 : f32[10]
  %72 = onnx.Pow %9, %65 : f64[]
  %73 = onnx.Sub %6, %72 : f64[]
  %74 = memory.init : f32[10]
  %"0.weight.exp_avg_sq" = memory.load %"0.weight.exp_avg_sq.buffer", %74 : f32[10]
  %75 = onnx.Mul %"0.weight.exp_avg_sq", %10 : f32[10]
  %76 = onnx.Mul %66, %11 : f32[10]
  %77 = onnx.Add %75, %76 : f32[10]
  %78 = memory.update %"0.weight.exp_avg_sq", %77 : f32[10]
  %79 = onnx.Pow %12, %65 : f64[]
  %80 = onnx.Sub %6, %79 : f64[]
  %81 = onnx.Sqrt %78 : f32[10]
  %"0.weight.exp_avg_sq.stored" = memory.store %"0.weight.exp_avg_sq.buffer", %78 : remote<f32[10]>
  %82 = onnx.Sqrt %80 : f64[]
  %83 = onnx.Cast %82 {to = f32} : f32[]
  %84 = onnx.Div %81, %83 : f32[10]
  %85 = onnx.Add %84, %13 : f32[10]
  %86 = onnx.Div %71, %85 : f32[10]
  %"0.weight.exp_avg.stored" = memory.store %"0.weight.exp_avg.buffer", %71 : remote<f32[10]>
  %87 = onnx.Div %58, %73 : f64[]
  %88 = onnx.Cast %87 {to = f32} : f32[]
  %89 = onnx.Mul %86, %88 : f32[10]
  %90 = onnx.Sub %63, %89 : f32[10]
  %91 = memory.gather %90 {over = "dp"} : f32[5, 4]
  %92 = memory.update %"0.weight", %91 : f32[5, 4]
  %93 = onnx.Expand %14 : f32[5, 4]
  %94 = memory.update %26, %93 : f32[5, 4]
  %95 = onnx.Mul %"0.bias", %61 : f32[5]
  %96 = onnx.Mul %54, %54 : f32[5]
  %97 = memory.init : f32[5]
  %"0.bias.exp_avg" = memory.load %"0.bias.exp_avg.buffer", %97 : f32[5]
  %98 = onnx.Mul %"0.bias.exp_avg", %7 : f32[5]
  %99 = onnx.Mul %54, %8 : f32[5]
  %100 = onnx.Add %98, %99 : f32[5]
  %101 = memory.update %"0.bias.exp_avg", %100 : f32[5]
  %102 = memory.init : f32[5]
  %"0.bias.exp_avg_sq" = memory.load %"0.bias.exp_avg_sq.buffer", %102 : f32[5]
  %103 = onnx.Mul %"0.bias.exp_avg_sq", %10 : f32[5]
  %104 = onnx.Mul %96, %11 : f32[5]
  %105 = onnx.Add %103, %104 : f32[5]
  %106 = memory.update %"0.bias.exp_avg_sq", %105 : f32[5]
  %107 = onnx.Sqrt %106 : f32[5]
  %"0.bias.exp_avg_sq.stored" = memory.store %"0.bias.exp_avg_sq.buffer", %106 : remote<f32[5]>
  %108 = onnx.Div %107, %83 : f32[5]
  %109 = onnx.Add %108, %13 : f32[5]
  %110 = onnx.Div %101, %109 : f32[5]
  %"0.bias.exp_avg.stored" = memory.store %"0.bias.exp_avg.buffer", %101 : remote<f32[5]>
  %111 = onnx.Mul %110, %88 : f32[5]
  %112 = onnx.Sub %95, %111 : f32[5]
  %113 = memory.update %"0.bias", %112 : f32[5]
  %114 = onnx.Expand %14 : f32[5]
  %115 = memory.update %29, %114 : f32[5]
  %116 = memory.shard %"2.weight" {over = "dp"} : f32[5]
  %117 = onnx.Mul %116, %61 : f32[5]
  %118 = onnx.Mul %55, %55 : f32[5]
  %119 = memory.init : f32[5]
  %"2.weight.exp_avg" = memory.load %"2.weight.exp_avg.buffer", %119 : f32[5]
  %120 = onnx.Mul %"2.weight.exp_avg", %7 : f32[5]
  %121 = onnx.Mul %55, %8 : f32[5]
  %122 = onnx.Add %120, %121 : f32[5]
  %123 = memory.update %"2.weight.exp_avg", %122 : f32[5]
  %124 = memory.init : f32[5]
  %"2.weight.exp_avg_sq" = memory.load %"2.weight.exp_avg_sq.buffer", %124 : f32[5]
  %125 = onnx.Mul %"2.weight.exp_avg_sq", %10 : f32[5]
  %126 = onnx.Mul %118, %11 : f32[5]
  %127 = onnx.Add %125, %126 : f32[5]
  %128 = memory.update %"2.weight.exp_avg_sq", %127 : f32[5]
  %129 = onnx.Sqrt %128 : f32[5]
  %"2.weight.exp_avg_sq.stored" = memory.store %"2.weight.exp_avg_sq.buffer", %128 : remote<f32[5]>
  %130 = onnx.Div %129, %83 : f32[5]
  %131 = onnx.Add %130, %13 : f32[5]
  %132 = onnx.Div %123, %131 : f32[5]
  %"2.weight.exp_avg.stored" = memory.store %"2.weight.exp_avg.buffer", %123 : remote<f32[5]>
  %133 = onnx.Mul %132, %88 : f32[5]
  %134 = onnx.Sub %117, %133 : f32[5]
  %135 = memory.gather %134 {over = "dp"} : f32[2, 5]
  %136 = memory.update %"2.weight", %135 : f32[2, 5]
  %137 = onnx.Expand %14 : f32[2, 5]
  %138 = memory.update %32, %137 : f32[2, 5]
  %139 = onnx.Mul %"2.bias", %61 : f32[2]
  %140 = onnx.Mul %56, %56 : f32[2]
  %141 = memory.init : f32[2]
  %"2.bias.exp_avg" = memory.load %"2.bias.exp_avg.buffer", %141 : f32[2]
  %142 = onnx.Mul %"2.bias.exp_avg", %7 : f32[2]
  %143 = onnx.Mul %56, %8 : f32[2]
  %144 = onnx.Add %142, %143 : f32[2]
  %145 = memory.update %"2.bias.exp_avg", %144 : f32[2]
  %146 = memory.init : f32[2]
  %"2.bias.exp_avg_sq" = memory.load %"2.bias.exp_avg_sq.buffer", %146 : f32[2]
  %147 = onnx.Mul %"2.bias.exp_avg_sq", %10 : f32[2]
  %148 = onnx.Mul %140, %11 : f32[2]
  %149 = onnx.Add %147, %148 : f32[2]
  %150 = memory.update %"2.bias.exp_avg_sq", %149 : f32[2]
  %151 = onnx.Sqrt %150 : f32[2]
  %"2.bias.exp_avg_sq.stored" = memory.store %"2.bias.exp_avg_sq.buffer", %150 : remote<f32[2]>
  %152 = onnx.Div %151, %83 : f32[2]
  %153 = onnx.Add %152, %13 : f32[2]
  %154 = onnx.Div %145, %153 : f32[2]
  %"2.bias.exp_avg.stored" = memory.store %"2.bias.exp_avg.buffer", %145 : remote<f32[2]>
  %155 = onnx.Mul %154, %88 : f32[2]
  %156 = onnx.Sub %139, %155 : f32[2]
  %157 = memory.update %"2.bias", %156 : f32[2]
  %158 = onnx.Expand %14 : f32[2]
  %159 = memory.update %35, %158 : f32[2]
  onnx.return %23 as "loss", %49 as "grad_norm"
}
