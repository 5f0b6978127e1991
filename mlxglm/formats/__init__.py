"""Checkpoint formats. Each turns its files into a config, named matrices and chat data."""
