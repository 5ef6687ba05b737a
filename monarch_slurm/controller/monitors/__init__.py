"""Monitors watch a running job, and turn what they see into events for the policy."""
