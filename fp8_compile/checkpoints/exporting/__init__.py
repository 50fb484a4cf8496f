"""Writing a model as an FP8 checkpoint that servers load."""
