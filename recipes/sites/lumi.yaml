# LUMI-G: whole nodes of four MI250X, which show as eight GPUs. From docs.lumi-supercomputer.eu.
# Inherit it last, so that it wins over a recipe for other hardware:
#   base: [llama3_8b.yaml, sites/lumi.yaml]
# Put your account (project_...) in your site file. docs/sites.md has the set-up commands.
cluster:
  device: gpu
  gpu: mi250x
  presets: [mi250x, lumi]
  # For GPUs 0 to 7. The system keeps the first core of each group of eight.
  cpu_masks: [49-55, 57-63, 17-23, 25-31, 1-7, 9-15, 33-39, 41-47]

slurm:
  partition: standard-g  # up to 2 days
  time: 12:00:00
  gpus_per_node: 8
  setup:
    - module use /appl/local/laifs/modules
    - module load lumi-aif-singularity-bindings  # lets an image see the project's file systems
  # The LUMI AI Factory's image of October 2026: Python 3.12, torch 2.11 and ROCm 7.2.
  # To use another, set slurm.container in your own recipe, as this file wins over your site file.
  container: /appl/local/laifs/containers/lumi-multitorch-u24r72f21m50t211-20261028_090706/lumi-multitorch-full-u24r72f21m50t211-20261028_090706.sif
  container_runtime: singularity
  extra:
    exclusive: true
    cpus-per-task: 56
    mem: 480G
