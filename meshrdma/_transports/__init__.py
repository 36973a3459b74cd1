"""The Python half of each transport: discovery, set-up, and the choice among the transports."""
