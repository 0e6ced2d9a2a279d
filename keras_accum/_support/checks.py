"""Checks on arguments, on the environment and on saved formats."""

import numbers

import keras

# Format 2 names the treatment of BatchNormalization and of embeddings in each config, counts the
# batches that were held, and weighs an open window in the same way on every backend.
FORMAT_VERSION = 2


def positive_int(name: str, value: object, advice: str = "") -> int:
    """Returns `value` as an int. NumPy's integers pass; booleans do not."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(
            f"`{name}` must be an integer of 1 or more. Received: {name}={value!r}. "
            + (advice or f"Pass a whole number, such as `{name}=8`.")
        )
    return int(value)


def one_of(name: str, value: object, *choices: object) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        listed = " or ".join(repr(choice) for choice in choices)
        raise ValueError(f"`{name}` must be {listed}. Received: {name}={value!r}.")


def require_supported_backend() -> None:
    if keras.backend.backend() not in ("tensorflow", "jax", "torch"):
        raise RuntimeError(
            "keras_accum needs Keras's TensorFlow, JAX or PyTorch backend. Received: "
            f"{keras.backend.backend()!r}. Set KERAS_BACKEND=tensorflow before Keras is imported."
        )


def require_trace(what: str) -> None:
    """Refuses a backend on which no trace shows a whole step."""
    require_supported_backend()
    if keras.backend.backend() == "torch":
        raise RuntimeError(
            f"{what} needs a trace of the whole step, which the PyTorch backend does not give. "
            "Train with `accumulation_steps` and `hold_batches=False`, which averages the batches' "
            "own gradients, or set KERAS_BACKEND to tensorflow or jax."
        )


def require_stream_or_trace(hold_batches: bool | str) -> None:
    if hold_batches is not False:
        require_trace("A result that is sure to be the large batch's")


def keras_3(cls: type) -> None:
    """Refuses a class of Keras 2, which `tf_keras` gives, and `tf.keras` in its legacy mode."""
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    is_inner_copy = any(c.__module__.startswith("tensorflow.python.keras") for c in cls.__mro__)
    if "tf_keras" in packages or is_inner_copy:
        raise TypeError(
            f"keras_accum needs Keras 3. Received: a Keras 2 `{cls.__name__}`. Build it "
            "with `import keras`, not with `tf_keras`, or with `tf.keras` while "
            "TF_USE_LEGACY_KERAS is set."
        )


def readable_format(version: object) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"This keras_accum reads format versions up to {FORMAT_VERSION}. Received: "
            f"format_version={version}. Upgrade keras_accum to open the file."
        )


def is_model(model: object) -> None:
    keras_3(type(model))
    if not isinstance(model, keras.Model):
        raise TypeError(f"Expected an instance of `keras.Model`. Received: {model!r}.")
