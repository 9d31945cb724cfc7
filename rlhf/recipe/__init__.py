"""Recipes: their keys, files and overrides. Nothing here imports torch."""
