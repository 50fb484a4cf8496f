"""`make gpu-check`: what a short time on a GPU should tell us, in stages."""
