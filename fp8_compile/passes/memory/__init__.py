"""Choose what the forward pass saves, and what the backward pass computes again."""
