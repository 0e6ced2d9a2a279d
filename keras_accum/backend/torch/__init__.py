"""The PyTorch backend, where each op runs at once and no trace shows a whole step."""
