"""Lowers the quant dialect: `onnxruntime` and `tensorrt` hold each target's step."""
