"""Forward and backward passes on token trees."""
