"""Orders of passes as data, what they cost, and which to run. Nothing here does I/O."""
