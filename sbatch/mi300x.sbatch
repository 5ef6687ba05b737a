#!/bin/bash
# Usage: sbatch --partition=... --account=... sbatch/mi300x.sbatch recipes/mi300x.yaml [key=value ...]
# Whole nodes of eight MI300X, with one worker for each GPU.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
set -e

# Load ROCm and activate the environment that holds monarch-slurm, for example:
# module load rocm
# source .venv/bin/activate

exec monarch-slurm run "$@" cluster.device=gpu
