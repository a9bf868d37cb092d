"""Format results for the console, as HTML pages, as figures and as LaTeX. Nothing here computes a result."""
