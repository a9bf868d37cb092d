"""Read, validate and write the trace table, and convert it to request x mode matrices."""
