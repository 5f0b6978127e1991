"""The prompt cache: what attention remembers of earlier prompts, in memory and on disk."""
