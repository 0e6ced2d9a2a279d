"""Trains on several workers, which exchange gradients once for each window of 8 batches.

Run it on each machine with TF_CONFIG set. Without TF_CONFIG it starts two workers on this one.
"""

import json
import os
import socket
import subprocess
import sys

import keras
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits

import keras_accum


def work() -> None:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    keras.utils.set_random_seed(0)
    with strategy.scope():
        body = [layers.Dense(64), layers.BatchNormalization(momentum=0.8), layers.ReLU()]
        model = keras.Sequential([keras.Input((64,)), *body, layers.Dense(10, "softmax")])
        model = keras_accum.with_accumulation(model)
        optimizer, loss = keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy"
        model.compile(optimizer, loss, metrics=["accuracy"], accumulation_steps=8)

    x, y = load_digits(return_X_y=True)
    rows = tf.data.Dataset.from_tensor_slices((x / 16, y))
    # Each worker takes its share of each batch, so all must shuffle alike.
    train, test = rows.take(1400).shuffle(1400, seed=0).batch(16), rows.skip(1400).batch(16)
    model.fit(train, validation_data=test, epochs=3, shuffle=False, verbose=2)
    print(f"Test accuracy {model.evaluate(test, verbose=0)[1]:.3f}")


def start_two_workers() -> None:
    """Runs this program twice, and shows the first one's output."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (a, b)]}
    workers = []
    for index, output in enumerate((None, subprocess.DEVNULL)):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        environment = {**os.environ, "TF_CONFIG": config}
        workers.append(
            subprocess.Popen([sys.executable, *sys.argv], env=environment, stdout=output)
        )
    sys.exit(max(abs(worker.wait()) for worker in workers))


if __name__ == "__main__":
    work() if "TF_CONFIG" in os.environ else start_two_workers()
