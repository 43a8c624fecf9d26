"""jblend beside other engines, and beside what the machine can do at all."""
