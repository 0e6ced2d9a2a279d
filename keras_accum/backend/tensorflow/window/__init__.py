"""The parts of the window that depend on TensorFlow's graphs, kernels and checkpoints."""
