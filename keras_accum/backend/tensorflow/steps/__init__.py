"""What `fit`, `evaluate` and `predict` call on TensorFlow, in each mode."""
