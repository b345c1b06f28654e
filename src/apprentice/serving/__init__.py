"""A trained agent at work: its API, its journal, and the expert's inbox."""
