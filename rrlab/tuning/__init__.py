"""Optuna searches over the thresholds and modes of a rule table, and over the hyperparameters of trainers."""
