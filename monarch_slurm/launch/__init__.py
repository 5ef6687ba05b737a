"""The ways to start a run, and to steer one from outside."""
