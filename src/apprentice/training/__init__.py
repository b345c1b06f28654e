"""The one loop, and the rollouts, imitation and evaluation around it."""
