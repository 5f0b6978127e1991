"""One thin adapter for each wire protocol."""
