"""Load generation: arrival patterns, warm-up requests and workload replay."""
