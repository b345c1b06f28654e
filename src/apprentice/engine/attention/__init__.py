"""Attention over a token tree: one interface, and a kernel for each kind of work."""
