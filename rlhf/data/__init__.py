"""From files to prompts and preference pairs. Nothing here imports torch."""
