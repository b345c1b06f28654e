"""Messages to ids and back."""
