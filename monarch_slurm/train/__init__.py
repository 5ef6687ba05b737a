"""One rank's training: the task, its batches, the step, the optimizer and the state to save."""
