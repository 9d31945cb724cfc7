"""One module for each command of `rlhf.cli`."""
