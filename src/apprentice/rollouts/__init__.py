"""Playing episodes, and deciding whose fault a failed one is."""
