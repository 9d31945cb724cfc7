"""The training loop, and one trainer for each `task`."""
