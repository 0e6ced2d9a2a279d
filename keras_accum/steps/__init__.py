"""Leads Keras's calls to a mode: it compiles, enters a step, and ends each epoch."""
