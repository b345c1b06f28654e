"""Sampling replies in continuous batches, from a cache of shared prefixes."""
