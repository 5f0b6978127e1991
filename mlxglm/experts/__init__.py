"""Routed experts, streamed from disk through a cache. The model sees only `RoutedExperts`."""
