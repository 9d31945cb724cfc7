"""Language models: loading, LoRA, chat rendering, packing, attention, heads and memory planning."""
