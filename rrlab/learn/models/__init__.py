"""Fitting of cost models. `gbm` and `mlp` load LightGBM and PyTorch, so import them only when fitting."""
