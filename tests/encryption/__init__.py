"""What is on the wire between agents, and what happens when it is altered."""
