"""Token requests in, token logs out: scheduling, forward passes, sampling and speculative decoding."""
