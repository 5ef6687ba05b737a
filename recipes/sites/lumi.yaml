# LUMI-G: whole nodes of four MI250X, which show as eight GPUs. From docs.lumi-supercomputer.eu.
# Inherit it last, so that it wins over a recipe for other hardware:
#   base: [llama3_8b.yaml, sites/lumi.yaml]
# Put your account (project_...) and your image in your site file; docs/clusters.md shows how.
# lumi_ai_factory.yaml is this recipe with the image that LUMI recommends.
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
  container_runtime: singularity
  extra:
    exclusive: true
    cpus-per-task: 56
    mem: 480G
