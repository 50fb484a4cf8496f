"""What our graphs are made of: operators, the records on each GEMM, and the builder."""
