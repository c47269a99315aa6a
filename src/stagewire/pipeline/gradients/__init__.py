"""Backward passes in two halves, and the sums over tied weights and replicas."""
