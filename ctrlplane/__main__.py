"""Runs the `ctrlplane` command for `python -m ctrlplane`."""

from ctrlplane._cli.main import main

main()
