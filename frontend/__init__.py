"""Readers that turn ONNX and torch graphs into the IR."""
