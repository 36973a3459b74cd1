"""The `meshrdma selftest` command."""
