"""Tokens as actions: language models on the fast path."""
