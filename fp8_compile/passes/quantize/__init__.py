"""Replace the selected GEMMs with amaxes, scales, casts and FP8 products."""
