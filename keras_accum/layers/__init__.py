"""What the library knows of Keras's layers on any backend: their state and their marks."""
