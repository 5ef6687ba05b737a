"""The controller: one process for each job, which drives the workers and recovers from faults."""
