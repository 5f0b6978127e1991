"""GLM-5.2's forward pass."""
