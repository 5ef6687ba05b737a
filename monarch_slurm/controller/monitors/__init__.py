"""Monitors watch read-only views of the job, and report what they find. They decide nothing."""
