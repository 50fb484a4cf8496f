"""Move fewer bytes for the same results: share casts, gather FP8, and merge casts."""
