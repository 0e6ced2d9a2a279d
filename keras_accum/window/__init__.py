"""The window and its one owner, on any backend. It knows nothing of models."""
