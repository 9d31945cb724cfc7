"""From prompts to episodes: the collector, and the samplers that it uses."""
