"""The messages, limits and errors that the client and the server share."""
