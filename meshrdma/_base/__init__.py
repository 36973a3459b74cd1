"""What every other folder builds on: settings, threads, the event loop and network addresses."""
