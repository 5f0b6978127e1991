"""Token requests in, token events out: sampling, constraints, drafting, scheduling and the prefix cache."""
