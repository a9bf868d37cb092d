"""Export rule tables in the forms that production uses."""
