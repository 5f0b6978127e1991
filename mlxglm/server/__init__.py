"""The HTTP server. An adapter for each API translates its requests, and the reply's deltas into its answer."""
