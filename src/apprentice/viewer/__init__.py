"""The pages behind `apprentice view`."""
