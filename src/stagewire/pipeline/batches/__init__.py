"""A call's arguments, and the micro-batches that are cut from them."""
