"""Collection of a trace table: every request measured in every mode. Start reading at collector.py."""
