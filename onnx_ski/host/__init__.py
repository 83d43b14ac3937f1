"""What a model means: its inputs, its layers, and the heads that its outputs show."""
