"""Triton kernels, and the tile programs that they run. Nothing here knows of FX."""
