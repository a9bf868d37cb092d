"""The gateway: an OpenAI-compatible server that routes, admits and logs."""
