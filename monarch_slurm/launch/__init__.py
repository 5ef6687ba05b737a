"""The ways to start a run, and the handle on one."""
