"""The agent's side of the control plane: publishing its record and watching its peers' records."""
