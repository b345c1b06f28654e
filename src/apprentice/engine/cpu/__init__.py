"""Faster ways to compute the same network on a CPU."""
