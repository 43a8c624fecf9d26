"""The `jblend` command."""
