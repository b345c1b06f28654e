"""Sampling and learning on the token tree, which computes each distinct token once."""
