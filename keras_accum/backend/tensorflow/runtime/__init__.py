"""Replicas, batches, variables and private names: what the rest of the backend stands on."""
