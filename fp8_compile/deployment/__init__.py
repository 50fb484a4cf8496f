"""Programs from `torch.export` that multiply in FP8 without this package."""
