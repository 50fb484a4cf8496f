"""Triton kernels, as templates. Nothing here knows of FX."""
