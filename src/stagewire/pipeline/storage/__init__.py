"""Weights in and out: their first values, checkpoints, and files for other libraries."""
