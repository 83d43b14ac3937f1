from onnx_ski.cli import main

main()
