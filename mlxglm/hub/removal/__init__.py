"""Deleting a download: only what mlxglm fetched, and only what nothing else needs."""
