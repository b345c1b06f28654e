"""The larger commands. Heavy modules load inside those that need them."""
