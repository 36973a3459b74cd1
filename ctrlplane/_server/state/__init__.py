"""The store's keys, and the server's in-memory copy of their values."""
