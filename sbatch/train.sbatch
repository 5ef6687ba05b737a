#!/bin/bash
# Usage: sbatch [sbatch options] sbatch/train.sbatch RECIPE [key=value ...]
# Copy this file, and add your site's partition, account, GPUs and modules.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
set -e

# No srun here: `run` starts its own agent on every node of the allocation.
exec monarch-slurm run "$@"
