"""A checkpoint's files: reading what they hold, and getting them onto a disk. Nothing here imports MLX."""
