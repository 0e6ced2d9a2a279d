"""The arithmetic of means and variances, and the layers that they are read from."""
