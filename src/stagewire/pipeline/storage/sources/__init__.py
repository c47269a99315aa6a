"""Where a model's first values come from: files that others wrote, and its own initialisers."""
