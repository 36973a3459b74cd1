"""What the server does for each request. Nothing here knows of HTTP."""
