"""A run's folder, and what the terminal shows of it."""
