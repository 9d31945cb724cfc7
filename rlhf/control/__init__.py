"""Gymnasium environments, small networks, and the learners that only they use."""
