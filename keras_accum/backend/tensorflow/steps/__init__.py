"""Runs a step on a plan or as it is written, and proves that one is row-wise."""
