"""What an agent is made of. Nothing here knows how the model is run."""
