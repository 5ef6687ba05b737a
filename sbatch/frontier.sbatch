#!/bin/bash
# Usage: sbatch --account=ABC123 sbatch/frontier.sbatch RECIPE [key=value ...]
# Whole Frontier nodes. RECIPE inherits from recipes/sites/frontier.yaml, which loads the modules.
#SBATCH --job-name=train
#SBATCH --partition=batch
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=56
#SBATCH --threads-per-core=1
#SBATCH --gpus-per-node=8
#SBATCH --constraint=nvme
#SBATCH --network=disable_rdzv_get
#SBATCH --time=02:00:00
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
set -e

# Activate the conda environment that holds Python 3.12, torch 2.10.0 for ROCm 7.1 and
# monarch-slurm. docs/clusters.md shows how to make it.
# module load miniforge3/23.11.0-0
# source activate /path/to/my_env

exec monarch-slurm run "$@" cluster.device=gpu
