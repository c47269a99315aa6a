"""Drops a forward pass's activations, and repeats the pass when they are needed."""
