"""Reading files with uniform errors, writing them atomically, and deciding which may be overwritten."""
