"""The mixin's two modes, and how they meet the state that Keras's `fit` passes around."""
