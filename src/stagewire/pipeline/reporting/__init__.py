"""Where a step's time went, as numbers, a table, a trace and a picture."""
