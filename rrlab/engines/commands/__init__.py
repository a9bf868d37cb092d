"""Read the command that a user launches a server with, and propose modes to compare with it."""
