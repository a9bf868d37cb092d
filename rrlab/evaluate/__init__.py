"""Score policies on a trace matrix, select the one to export, and derive typed findings."""
