"""Turns a TCP socket into an authenticated control socket, on which two agents negotiate."""
