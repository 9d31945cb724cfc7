"""`rlhf compare`: planning a grid of runs, and running it."""
