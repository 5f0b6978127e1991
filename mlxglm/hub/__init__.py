"""Checkpoints from the Hugging Face Hub: downloading them, finding them again, and checking their hashes."""
