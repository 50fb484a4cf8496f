"""After partitioning: fuse operators into tile programs, and hand the rest to Inductor."""
