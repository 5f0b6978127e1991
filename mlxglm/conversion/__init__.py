"""Quantizing the official weights into container shards."""
