"""Scripts for a checkout. They are not in the wheel."""
