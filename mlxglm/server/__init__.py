"""The HTTP server. An adapter in `apis` turns a body into a `Task`, and a `Generation`'s deltas into its own events."""
