"""Small tools that know nothing of agents: seeds, secrets, files and text."""
