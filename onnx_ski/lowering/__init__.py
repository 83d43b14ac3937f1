"""Circuit → rows of numbers → ONNX nodes. This stage knows nothing of the host."""
