"""Formats, recipes, and a plain-torch reference of every FP8 operation."""
