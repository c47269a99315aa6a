"""The `stagewire` command line. The processes that it starts are run by `stagewire.elastic`."""
