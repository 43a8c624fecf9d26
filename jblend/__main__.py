"""`python -m jblend` is the `jblend` command."""

from jblend.cli.main import main

main()
