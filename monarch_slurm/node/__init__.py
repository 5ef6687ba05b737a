"""A compute node: where its workers run, whether it is healthy, and what software it has."""
