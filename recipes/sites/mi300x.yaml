# Any cluster with nodes of eight MI300X. Inherit it last:
#   base: [llama3_8b.yaml, sites/mi300x.yaml]
# Put your account and partition in your site file; docs/clusters.md shows how.
# Such nodes differ in their cores, so the workers' binding is read from each node.
cluster:
  device: gpu
  gpu: mi300x
  presets: [mi300x]  # add your fabric: infiniband or roce

slurm:
  time: 12:00:00
  gpus_per_node: 8
  extra:
    exclusive: true
    mem: 0
