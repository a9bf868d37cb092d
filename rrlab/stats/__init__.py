"""Splits, intervals and bounds. The sampling unit of each is a group of requests."""
