"""One trainer for each `task`: it joins data, models and the core, and runs a step at a time."""
