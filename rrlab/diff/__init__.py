"""The differences between stored outputs, and their labelling by a person or a judge."""
