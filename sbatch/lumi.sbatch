#!/bin/bash
# Usage: sbatch --account=project_... sbatch/lumi.sbatch RECIPE [key=value ...]
# Whole LUMI-G nodes. RECIPE inherits from recipes/sites/lumi_ai_factory.yaml, which loads
# the modules and names the LUMI AI Factory's image, or from lumi.yaml for an image of your own.
#SBATCH --job-name=train
#SBATCH --partition=standard-g
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=56
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=480G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
set -e

# Activate the environment that holds monarch-slurm. It needs no torch; see docs/clusters.md.
# module load cray-python
# source .venv/bin/activate

exec monarch-slurm run "$@" cluster.device=gpu
