"""The `meshrdma` command. Except for `doctor`, its subcommands use only the public API."""
