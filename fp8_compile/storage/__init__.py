"""Parameters stored in FP8, and training them."""
