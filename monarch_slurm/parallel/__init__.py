"""How a model and its gradients are spread over the workers."""
