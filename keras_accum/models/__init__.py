"""What the library knows of Keras models on any backend: their steps, their state and marks."""
