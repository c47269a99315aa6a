"""Runs one stage's passes in any order, and moves their results between chunks."""
