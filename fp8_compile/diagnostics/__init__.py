"""The report of what ran in FP8, and what it cost in accuracy."""
