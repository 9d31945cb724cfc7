# accelerate launch --config_file ddp.yaml --num_processes 8 -m rlhf train RECIPE
# The recipe's `precision` and `sharding` apply. This has not been run on GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
num_machines: 1
num_processes: 2
