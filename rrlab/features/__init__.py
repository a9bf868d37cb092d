"""Request features: their names, their extraction from a request body, and their drift."""
