"""The `meshrdma bench` command."""
