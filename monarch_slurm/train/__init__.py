"""Training: the model, the data, the step, and the actor that runs them."""
