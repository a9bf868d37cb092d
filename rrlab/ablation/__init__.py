"""Ablations, which each change one thing about a run, and the reproduction of the RequestRouter study."""
