"""The `meshrdma doctor` command."""
