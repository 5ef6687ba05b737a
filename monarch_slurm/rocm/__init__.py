"""Everything that is particular to AMD GPUs: topology, sensors, settings and error messages."""
