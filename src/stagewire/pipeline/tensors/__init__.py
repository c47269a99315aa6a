"""Finding tensors in values, telling what was done to them, and carrying them over a cut."""
