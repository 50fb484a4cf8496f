"""Generating and counting the code for a GPU on a machine that has none."""
