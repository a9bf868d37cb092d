"""The requests of an experiment, their sources and their scorers."""
