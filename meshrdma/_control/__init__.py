"""Publishes the agent's record and watches its peers' records, if it has a control plane."""
