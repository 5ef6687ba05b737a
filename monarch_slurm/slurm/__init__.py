"""Everything that speaks to Slurm, and the containers in which its jobs may run."""
