"""Reading an FP8 checkpoint into a model."""
