"""The chips: what their GEMMs accept, and a model of how fast they run."""
