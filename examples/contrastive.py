"""Two towers learn to match the halves of Fashion-MNIST images: 1024 rows, 32 at a time.

Each top half must pick its bottom half out of the whole batch, so the loss couples all rows. The
last update has all 32,768 rows in one batch, whose matrix of scores alone would take 4 GB.
"""

import argparse
from typing import Any

import fashion_mnist
import keras
import numpy as np
from keras import layers, ops

import keras_accum


def tower() -> keras.Model:
    body = [layers.Conv2D(channels, 3, 2, "same", activation="relu") for channels in (16, 32)]
    head = [layers.Flatten(), layers.Dropout(0.1), layers.Dense(64), layers.UnitNormalization()]
    return keras.Sequential([keras.Input((14, 28, 1)), *body, *head])


class TwoTowers(keras_accum.AccumulationMixin, keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.top, self.bottom = tower(), tower()
        self.log_scale = self.add_weight((), keras.initializers.Constant(3.0))

    def call(self, images: Any) -> tuple[Any, Any]:
        return self.top(images[:, :14]), self.bottom(images[:, 14:])

    def compute_loss(self, x: Any, y: Any, y_pred: Any, sample_weight: Any, training: bool) -> Any:
        logits = ops.matmul(y_pred[0], ops.transpose(y_pred[1])) * ops.exp(self.log_scale)
        matches = ops.arange(ops.shape(logits)[0])
        both_ways = (logits, ops.transpose(logits))
        return sum(
            ops.mean(ops.sparse_categorical_crossentropy(matches, z, True)) for z in both_ways
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fashion_mnist.add_arguments(parser, rows=32_768, epochs=3)
    args = parser.parse_args()
    (train, _), (test, _) = (fashion_mnist.arrays(args, split) for split in ("train", "test"))

    keras.utils.set_random_seed(0)
    model = TwoTowers()
    model.compile(keras.optimizers.Adam(3e-3), micro_batch_size=32)
    print(keras_accum.explain(model, train[:1024]))
    print(keras_accum.verify(model, train[:64]))
    model.fit(train, batch_size=1024, epochs=args.epochs)

    print(f"\nOne more update, with {len(train):,} rows in the batch")
    print(keras_accum.explain(model, train))
    model.fit(train, batch_size=len(train))

    tops, bottoms = model.predict(test[:1000], verbose=0)
    found = np.mean((tops @ bottoms.T).argmax(axis=1) == np.arange(len(tops)))
    print(f"Picks the right half out of {len(tops)} for {found:.1%} of the test images")


if __name__ == "__main__":
    main()
