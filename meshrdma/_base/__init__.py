"""Settings, threads, the event loop and network addresses."""
