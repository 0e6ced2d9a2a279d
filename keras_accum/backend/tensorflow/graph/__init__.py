"""What all phases know of TensorFlow's ops: their traits, their places, and how to copy them."""
