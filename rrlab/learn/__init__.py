"""Training of routers: the trainers, and the quality calibration that they share."""
