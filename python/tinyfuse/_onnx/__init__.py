"""ONNX: its ops, and from_onnx."""
