"""Calibration: a sequence of candidate routers of increasing risk, tested in order on held-out groups."""
