"""Several processes: collectives, FSDP2, and starting and stopping them."""
