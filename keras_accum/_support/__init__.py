"""What every other layer uses: settings, messages, hooks and the private names of Keras."""
