"""The wrapper on PyTorch, where each op runs at once and no trace shows a whole step."""
