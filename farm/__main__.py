"""Lets `python -m farm` stand for `farm`."""

from farm.cli.main import main

main()
