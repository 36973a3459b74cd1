"""The server's logic. Nothing here knows about HTTP, and all of it runs on one event loop."""
