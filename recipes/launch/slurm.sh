#!/bin/bash
# sbatch slurm.sh RECIPE --output=SHARED_FOLDER [--key=value …]
# A job that is pre-empted is queued again, and resumes. This has not been run on a cluster.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the time limit, the run saves and stops.
#SBATCH --signal=TERM@300

# torchrun would otherwise allow 30 seconds between SIGTERM and SIGKILL. torch 2.13 reads this.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun --kill-on-bad-exit --wait=60 torchrun --nnodes="$SLURM_NNODES" --nproc-per-node=gpu \
  --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$first:29500" \
  -m rlhf train "$@"
