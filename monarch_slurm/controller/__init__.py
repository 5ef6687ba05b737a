"""The controller: it drives the workers, and carries out what the policy decides."""
