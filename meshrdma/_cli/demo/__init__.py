"""The `meshrdma demo` command."""
