"""Load router files and route requests with them. No module here imports a training library."""
