"""The agent as a member of a fleet: commands, drain and stop orders, and reports."""
