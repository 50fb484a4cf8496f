"""FP8 data between ranks, outside the graph."""
