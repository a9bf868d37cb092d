"""Capacity planning: a serving simulator, its calibration from logs, and the sizing of replica pools."""
