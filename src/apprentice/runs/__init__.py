"""The run folder: reading it, writing it, and exporting from it."""
