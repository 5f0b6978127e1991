"""What fits in memory and how fast it will run, worked out before anything is loaded."""
