"""Reward models, reward functions, and their weighted sum."""
