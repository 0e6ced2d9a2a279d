"""Weighs each micro-batch by what its loss was averaged over, for the modes without a plan."""
