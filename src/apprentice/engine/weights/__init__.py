"""Loading a network, and adding adapters to it."""
