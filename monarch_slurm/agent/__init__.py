"""The agent: one process on each node, which starts, watches and kills its workers."""
