"""FP8 checkpoints in safetensors: reading those of any tool, and writing ours."""
