"""Plug-ins for other programs. They use only the public API, and only those programs load them."""
