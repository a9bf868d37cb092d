"""One module for each command: typed options in, a typed result out, files written."""
