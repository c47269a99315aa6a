"""A stage's device, with the streams and random generators that belong to it."""
