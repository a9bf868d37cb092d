"""Inference engines: launching them, estimating their memory, and the client that calls them."""
