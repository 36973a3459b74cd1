"""This agent's own memory: finding a tensor's bytes, keeping them in place, registering them."""
