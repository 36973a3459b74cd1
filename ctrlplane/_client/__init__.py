"""The client of the control plane. It imports nothing of the server."""
