"""Every model behind one interface, `Backend`: local, on vLLM, or hosted."""
