"""The only way from the rest of the package to a framework. It loads Keras's own, and no other.

`backend` is that framework's implementation of `protocol.Backend`.
"""

import keras

from keras_accum.backend.protocol import Backend


def _load() -> Backend:
    if keras.backend.backend() == "tensorflow":
        from keras_accum.backend.tensorflow.interface import TensorFlowBackend

        return TensorFlowBackend()
    if keras.backend.backend() == "jax":
        from keras_accum.backend.jax.interface import JaxBackend

        return JaxBackend()
    if keras.backend.backend() == "torch":
        from keras_accum.backend.torch.interface import TorchBackend

        return TorchBackend()
    # It lets the package be imported, so that the first use can say what is wrong.
    return type("Unsupported", (Backend,), {})()


backend = _load()
