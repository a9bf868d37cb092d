"""The machine: its GPUs, and the energy that they use."""
