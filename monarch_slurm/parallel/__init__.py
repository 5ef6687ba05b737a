"""Spreads a model over ranks: the device mesh, sharding, and the synchronisation of gradients."""
