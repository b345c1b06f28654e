"""HTTP protocols. Each translates to and from one neutral request."""
