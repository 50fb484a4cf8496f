"""Find the GEMMs of each linear layer, and decide which of them run in FP8."""
