# LUMI-G with the LUMI AI Factory's image of October 2026: Python 3.12, torch 2.11 and ROCm 7.2.
# Inherit it last, so that it wins over a recipe for other hardware:
#   base: [llama3_8b.yaml, sites/lumi_ai_factory.yaml]
# Put your account (project_...) in your site file. docs/clusters.md has the set-up commands.
base: lumi.yaml

slurm:
  container: /appl/local/laifs/containers/lumi-multitorch-u24r72f21m50t211-20261028_090706/lumi-multitorch-full-u24r72f21m50t211-20261028_090706.sif
