"""Fine-tunes a pretrained ResNet-18 on scikit-learn's digits: first the head, then all of it."""

import keras
import keras_hub
import numpy as np
from sklearn.datasets import load_digits

import keras_accum

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def digits() -> tuple[np.ndarray, np.ndarray]:
    """Colour images from 0 to 255, which the task resizes and normalises."""
    x, y = load_digits(return_X_y=True)
    return np.repeat(x.reshape(-1, 8, 8, 1), 3, axis=-1).astype("float32") * 255 / 16, y


def pretrained() -> keras.Model:
    task = keras_hub.models.ImageClassifier.from_preset(
        "hf://timm/resnet18.a1_in1k", num_classes=10
    )
    task.preprocessor.image_size = (64, 64)
    return task


def main() -> None:
    x, y = digits()
    train, test = (x[:512], y[:512]), (x[-256:], y[-256:])
    model = keras_accum.with_accumulation(pretrained())

    # The pretrained statistics are those of photographs.
    keras_accum.recalibrate_statistics(model, train[0])

    model.backbone.trainable = False
    model.compile(keras.optimizers.Adam(0.01), LOSS, accumulation_steps=4)
    model.fit(*train, batch_size=16, epochs=3, validation_data=test)

    model.backbone.trainable = True
    model.compile(keras.optimizers.Adam(3e-4), LOSS, micro_batch_size=16)
    model.fit(*train, batch_size=64, epochs=2)
    # So few updates leave the moving statistics far behind the weights.
    keras_accum.recalibrate_statistics(model, train[0])
    print(f"Test accuracy {model.evaluate(*test, verbose=0)[1]:.3f}")


if __name__ == "__main__":
    main()
