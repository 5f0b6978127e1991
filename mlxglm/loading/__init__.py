"""From a checkpoint and a plan to a running model."""
