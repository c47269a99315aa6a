"""The embedded back end: a store in memory, served over gRPC by an agent or on its own."""
