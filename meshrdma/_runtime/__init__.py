"""Assembles an agent's parts, and shuts them down."""
