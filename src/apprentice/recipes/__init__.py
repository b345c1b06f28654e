"""Built-in recipes, written on the public API only."""
