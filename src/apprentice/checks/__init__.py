"""Finding out what a recipe really pays for: before training, and while it trains."""
