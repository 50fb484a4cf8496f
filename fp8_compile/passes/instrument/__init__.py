"""Add the operators that measure GEMMs, for `debug_sqnr` and `advise`."""
