# accelerate launch --config_file fsdp.yaml --num_processes 8 -m rlhf train RECIPE
# It is the same as `sharding: fsdp`, which wraps each layer. This has not been run on GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config: {fsdp_version: 2}
mixed_precision: "no"
num_machines: 1
num_processes: 2
