"""The `ctrlplane` command."""
