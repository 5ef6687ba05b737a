"""Sends a run's curves to the experiment trackers, Weights & Biases and MLflow.

Training knows nothing of them. For each tracker a separate process, the sender, reads the run's
TensorBoard files and sends the steps that the tracker lacks. Only that process imports the
tracker's library.
"""
