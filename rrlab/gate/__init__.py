"""The deployment gate: measure two candidates, check their limits, compare their costs and record the decision."""
