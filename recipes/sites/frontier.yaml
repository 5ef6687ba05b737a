# Frontier: whole nodes of four MI250X, which show as eight GPUs. From docs.olcf.ornl.gov.
# Inherit it last, so that it wins over a recipe for other hardware:
#   base: [llama3_8b.yaml, sites/frontier.yaml]
# Put your account (such as ABC123) in your site file. docs/clusters.md has the commands that
# install what OLCF's PyTorch guide names: conda-forge's Python 3.12, and torch 2.10.0 for ROCm 7.1.
cluster:
  device: gpu
  gpu: mi250x
  presets: [mi250x, frontier]
  # For GPUs 0 to 7. The system keeps the first core of each group of eight.
  cpu_masks: [49-55, 57-63, 17-23, 25-31, 1-7, 9-15, 33-39, 41-47]
  cache_dir: /mnt/bb/$USER  # the node's NVMe, which the constraint below asks for

slurm:
  partition: batch
  time: 02:00:00  # the most below 92 nodes
  gpus_per_node: 8
  setup:
    - module load PrgEnv-gnu/8.7.0
    - module load cpe/26.03
    - module load rocm/7.1.1  # it must match your torch's ROCm
    - module load craype-accel-amd-gfx90a
    - module load rccl-net-plugin  # without it RCCL uses TCP
    - export LD_LIBRARY_PATH=$CRAY_LD_LIBRARY_PATH:$LD_LIBRARY_PATH  # the libraries of cpe/26.03
  srun_args: [--network=disable_rdzv_get]
  extra:
    constraint: nvme
    network: disable_rdzv_get
    cpus-per-task: 56
    threads-per-core: 1  # the site's default; said here, it also tells us how to count the CPUs
    mem: null  # a job has whole nodes anyway
