"""Text ↔ syntax tree → circuit. This stage knows nothing of ONNX."""
