"""Looking into the user's model: its weights, its calls, and what its layers change."""
