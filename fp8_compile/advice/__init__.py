"""`advise`: measuring a model on a batch, and choosing recipes for it."""
