"""Prefix caching: the KV cache of earlier prompts, in memory and on disk."""
