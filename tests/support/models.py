"""Models as users write them. None has a line about accumulation or replicas."""

import keras
import numpy as np
from keras import layers, ops
from portable import differentiate, stateful
from reference import BACKEND, ROWS, needs_tensorflow, regression, rng, sgd, tf, tokens


def net(inputs, outputs, *more):
    body = [layers.Dense(6, "tanh"), *more, layers.Dense(outputs)]
    return keras.Sequential([keras.Input((inputs,)), *body])


def mse(a, b):
    return ops.mean(ops.square(a - b))


class Own(keras.Model):
    """A regression, whose subclasses change one thing about it."""

    def __init__(self, *more):
        super().__init__()
        self.net, self.tracker = net(4, 2, *more), keras.metrics.Mean(name="tracked")
        self.built = True

    @staticmethod
    def data():
        return regression()

    @staticmethod
    def arguments():
        return {"optimizer": sgd()}

    def call(self, x, training=False):
        return self.net(x, training=training)

    def objective(self, x, y):
        return mse(y, self(x, training=True))

    def gradients(self, data):
        return differentiate(self, lambda: self.objective(*data[:2]))

    @stateful
    def train_step(self, data):
        loss, gradients = self.gradients(data)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        return self.logs(loss)

    @stateful
    def test_step(self, data):
        return self.logs(mse(data[1], self(data[0])) / ops.std(data[1]))

    def logs(self, loss):
        self.tracker.update_state(loss)
        return {"tracked": self.tracker.result()}


class Vae(Own):
    def __init__(self):
        super().__init__()
        self.decoder, self.seed = net(1, 4), keras.random.SeedGenerator(1)

    def objective(self, x, _):
        mean, log_variance = ops.split(self.net(x), 2, axis=1)
        noise = keras.random.normal((ops.shape(x)[0], 1), seed=self.seed)
        decoded = self.decoder(mean + ops.exp(log_variance / 2) * noise)
        divergence = ops.sum(ops.exp(log_variance) + mean**2 - 1 - log_variance, axis=1) / 2
        return ops.mean(ops.sum(ops.square(x - decoded), axis=1)) + ops.mean(divergence)


class Gan(keras.Model):
    def __init__(self):
        needs_tensorflow()  # On JAX, Keras has no place for a second optimizer's state.
        super().__init__()
        self.generator, self.critic = net(3, 4), net(4, 1, layers.Dropout(0.2, seed=2))
        self.seed = keras.random.SeedGenerator(1)
        self.trackers = [keras.metrics.Mean(name=name) for name in ("critic", "generator")]
        self.built = True

    @staticmethod
    def data():
        return regression()[0]

    @staticmethod
    def arguments():
        return {"critic_optimizer": sgd(), "generator_optimizer": keras.optimizers.Adam(0.01)}

    def compile(self, critic_optimizer, generator_optimizer):
        super().compile()
        self.critic_optimizer, self.generator_optimizer = critic_optimizer, generator_optimizer
        self.crossentropy = keras.losses.BinaryCrossentropy(from_logits=True)

    def fakes(self, rows):
        return self.generator(keras.random.normal((rows, 3), seed=self.seed))

    def critic_loss(self, real, rows):
        labels = ops.concatenate([ops.ones((rows, 1)), ops.zeros((rows, 1))])
        labels += 0.05 * keras.random.uniform(ops.shape(labels), seed=self.seed)
        both = ops.concatenate([self.fakes(rows), real])
        return self.crossentropy(labels, self.critic(both, training=True))

    def generator_loss(self, rows):
        return self.crossentropy(ops.zeros((rows, 1)), self.critic(self.fakes(rows)))

    def learn(self, optimizer, part, tracker, loss, *arguments):
        with tf.GradientTape() as tape:
            value = loss(*arguments)
        optimizer.apply(tape.gradient(value, part.trainable_weights), part.trainable_weights)
        tracker.update_state(value)

    @stateful
    def train_step(self, real):
        rows, (first, second) = ops.shape(real)[0], self.trackers
        self.learn(self.critic_optimizer, self.critic, first, self.critic_loss, real, rows)
        self.learn(self.generator_optimizer, self.generator, second, self.generator_loss, rows)
        return {tracker.name: tracker.result() for tracker in self.trackers}


class WassersteinGan(Gan):
    """Two updates of the critic, each with a gradient penalty."""

    def critic_loss(self, real, rows):
        fake = self.fakes(rows)
        between = real + keras.random.uniform((rows, 1), seed=self.seed) * (fake - real)
        with tf.GradientTape() as tape:
            tape.watch(between)
            score = self.critic(between, training=True)
        slopes = tf.sqrt(tf.reduce_sum(tf.square(tape.gradient(score, between)), axis=1))
        return ops.mean(self.critic(fake)) - ops.mean(self.critic(real)) + mse(slopes, 1.0)

    @stateful
    def train_step(self, real):
        arguments = self.critic_loss, real, tf.shape(real)[0]
        self.learn(self.critic_optimizer, self.critic, self.trackers[0], *arguments)
        return super().train_step(real)


class Distiller(Own):
    def __init__(self):
        super().__init__()
        self.teacher = net(4, 2)
        self.teacher.trainable = False

    @staticmethod
    def arguments():
        return {"optimizer": sgd(), "temperature": 3.0}

    def compile(self, optimizer, temperature, **kwargs):
        super().compile(optimizer=optimizer, **kwargs)
        self.temperature, self.divergence = temperature, keras.losses.KLDivergence()

    def objective(self, x, y):
        ours = self(x)
        soft = [ops.softmax(logits / self.temperature) for logits in (self.teacher(x), ours)]
        return mse(y, ours) + self.temperature**2 * self.divergence(*soft)


class SimClr(Own):
    """With a linear probe that has an optimizer of its own."""

    def __init__(self):
        super().__init__()
        self.noise, self.probe = layers.GaussianNoise(0.3, seed=1), net(2, 2)
        self.probe_optimizer = sgd()

    @stateful
    def train_step(self, data):
        x, y = data[:2]
        with tf.GradientTape() as tape:
            views = ops.concatenate([self.noise(x, training=True) for _ in range(2)])
            left, right = ops.split(ops.normalize(self.net(views)), 2)
            logits, matches = left @ ops.transpose(right) / 0.5, ops.arange(ops.shape(x)[0])
            loss = ops.mean(ops.sparse_categorical_crossentropy(matches, logits, True))
        self.optimizer.apply(tape.gradient(loss, self.net.weights), self.net.weights)
        with tf.GradientTape() as tape:
            error = mse(y, self.probe(self.net(x)))
        self.probe_optimizer.apply(tape.gradient(error, self.probe.weights), self.probe.weights)
        return self.logs(loss + error)


class Diffusion(Own):
    def __init__(self):
        super().__init__()
        self.average, self.seed = keras.models.clone_model(self.net), keras.random.SeedGenerator(1)
        self.average.trainable = False

    def objective(self, x, y):
        noise = keras.random.normal(ops.shape(y), seed=self.seed)
        time = keras.random.randint((ops.shape(x)[0],), 0, 10, seed=self.seed)
        level = ops.take(np.linspace(0.1, 0.9, 10, dtype="float32"), time)[:, None]
        return mse(noise, self.net(ops.concatenate([y * (1 - level) + noise * level, x[:, :2]], 1)))

    @stateful
    def train_step(self, data):
        logs = super().train_step(data)
        for weight, average in zip(self.net.weights, self.average.weights, strict=True):
            average.assign(0.7 * average + 0.3 * weight)
        return logs


class Dino(Diffusion):
    """A teacher that follows the student, and a centre that follows the teacher."""

    def __init__(self):
        super().__init__()
        self.center = tf.Variable(tf.zeros(2), trainable=False)

    def objective(self, x, _):
        taught = self.average(x)
        loss = ops.categorical_crossentropy(ops.softmax(taught - self.center), self(x + 1), True)
        self.center.assign(0.5 * self.center + 0.5 * ops.mean(taught, axis=0))
        return ops.mean(loss)


class Moco(Own):
    def __init__(self):
        super().__init__()
        self.queue = tf.Variable(tf.ones((16, 2)), trainable=False)

    def objective(self, x, y):
        ours = self(x)
        logits = ops.concatenate(
            [ops.sum(ours * y, 1)[:, None], ours @ tf.transpose(self.queue)], 1
        )
        self.queue.assign(tf.concat([y, self.queue], 0)[:16])
        return -ops.mean(ops.log_softmax(logits)[:, 0])


class BarlowTwins(Own):
    def objective(self, x, _):
        left, right = (
            (z - ops.mean(z, 0)) / ops.std(z, 0) for z in (self(x), self(ops.flip(x, 1)))
        )
        correlation = ops.transpose(left) @ right / ops.cast(ops.shape(x)[0], "float32")
        return 0.1 * ops.sum(ops.square(correlation - ops.eye(2)))


class ClippedByHand(Own):
    def gradients(self, data):
        loss, gradients = super().gradients(data)
        return loss, tf.clip_by_global_norm(gradients, 0.3)[0]


class SharpnessAware(Own):
    def gradients(self, data):
        _, gradients = super().gradients(data)
        steps = [0.3 * g / tf.linalg.global_norm(gradients) for g in gradients]
        for weight, step in zip(self.trainable_weights, steps, strict=True):
            weight.assign_add(step)
        found = super().gradients(data)
        for weight, step in zip(self.trainable_weights, steps, strict=True):
            weight.assign_sub(step)
        return found


class Adversarial(Own):
    def objective(self, x, y):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = mse(y, self(x))
        return loss + mse(y, self(x + tf.stop_gradient(tape.gradient(loss, x))))


class MixUp(Own):
    def __init__(self):
        super().__init__()
        self.seed = keras.random.SeedGenerator(1)

    def objective(self, x, y):
        order = keras.random.shuffle(ops.arange(ops.shape(x)[0]), seed=self.seed)
        share = keras.random.uniform((), seed=self.seed)
        x, y = (share * t + (1 - share) * ops.take(t, order, axis=0) for t in (x, y))
        return super().objective(x, y)


class HardestHalf(Own):
    def objective(self, x, y):
        each = ops.mean(ops.square(y - self(x)), axis=1)
        return ops.mean(tf.math.top_k(each, (tf.shape(x)[0] + 1) // 2).values)


class PhysicsInformed(Own):
    """Fits the Laplacian of its first output."""

    def objective(self, x, y):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                field = self(x)[:, 0]
            slope = inner.gradient(field, x)
        return mse(tf.linalg.trace(outer.batch_jacobian(slope, x)), y[:, 0]) + mse(field, y[:, 1])


class LabelledOnly(Own):
    """Its head sees only the rows that have a label."""

    def objective(self, x, y):
        body, head = self.net.layers[0], self.net.layers[-1]
        labelled = y[:, 0] > 0
        return mse(head(tf.boolean_mask(body(x), labelled)), tf.boolean_mask(y, labelled))


class SkipsOutliers(Own):
    """Python's own control flow, by way of AutoGraph."""

    @(tf.function if BACKEND == "tensorflow" else lambda _: stateful(lambda *_: tf.function))
    def train_step(self, data):
        loss, gradients = self.gradients(data)
        if loss > 100:
            gradients = [gradient * 0 for gradient in gradients]
        self.optimizer.apply(gradients, self.trainable_weights)
        return self.logs(loss)


class ForReplicas(Own):
    """With the lines that TensorFlow's guide to distribution asks for."""

    def objective(self, x, y):
        each = ops.mean(ops.square(y - self(x)), axis=1)
        penalty = tf.nn.scale_regularization_loss(0.1 * ops.sum(self.net.weights[0] ** 2))
        replicas = tf.distribute.get_replica_context().num_replicas_in_sync
        total = tf.distribute.get_replica_context().all_reduce("SUM", ops.sum(each))
        extra = ops.mean(each) / self.distribute_strategy.num_replicas_in_sync / replicas
        return tf.nn.compute_average_loss(each) + penalty + extra + 0.01 * total


class Stock(keras.Model):
    """Its subclasses keep Keras's own `train_step`."""

    data = staticmethod(regression)

    def __init__(self, *more, body=None):
        super().__init__()
        self.net = keras.Sequential(body) if body else net(4, 2, *more)

    @staticmethod
    def arguments():
        return {"optimizer": sgd(), "loss": "mse"}

    def call(self, x, training=False):
        return self.net(x, training=training)


class MaskedMean(Stock):
    data = staticmethod(tokens)

    def __init__(self):
        super().__init__(body=[layers.Embedding(9, 4), layers.Dense(9)])

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        mask = ops.cast(y >= 0, "float32")
        each = ops.sparse_categorical_crossentropy(ops.maximum(y, 0), y_pred, from_logits=True)
        return ops.sum(each * mask) / ops.sum(mask)


class LossOnTheSpot(MaskedMean):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return keras.losses.SparseCategoricalCrossentropy(True, ignore_class=-1)(y, y_pred)


class Ctc(Stock):
    def __init__(self):
        super().__init__(body=[layers.Bidirectional(layers.GRU(3, return_sequences=True))])

    @staticmethod
    def data():
        return rng().normal(size=(ROWS, 8, 2)).astype("float32"), tokens(length=3, vocabulary=6)[0]

    @staticmethod
    def arguments():
        return {"optimizer": sgd(), "loss": keras.losses.CTC()}


class Experts(Stock):
    """Each row goes to one expert, and a product of two means balances their loads."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = layers.Dense(3, "softmax"), [net(4, 4) for _ in range(3)]

    def call(self, x):
        shares = self.router(x)
        choice = ops.one_hot(ops.argmax(shares, axis=1), 3)
        self.add_loss(3 * ops.sum(ops.mean(choice, axis=0) * ops.mean(shares, axis=0)))
        for i, expert in enumerate(self.experts):
            at = tf.where(choice[:, i] > 0)
            x = tf.tensor_scatter_nd_add(x, at, expert(tf.gather_nd(x, at)))
        return self.net(x * ops.max(shares, axis=1, keepdims=True))


class Detector(Stock):
    """Its box loss is a mean over the positive anchors."""

    def __init__(self, *more):
        super().__init__(body=[layers.Conv2D(4, 2, 2, activation="tanh"), *more])
        self.head = layers.Conv2D(3, 1)

    @staticmethod
    def data():
        return tuple(
            rng(i).normal(size=(ROWS, n, n, 3)).astype("float32") for i, n in ((0, 4), (1, 2))
        )

    def call(self, x, training=False):
        return self.head(self.net(x, training=training))

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        is_positive = y[..., 0] > 0.8
        found = ops.binary_crossentropy(ops.cast(is_positive, "float32"), y_pred[..., 0], True)
        boxes = tf.boolean_mask(ops.abs(y - y_pred)[..., 1:], is_positive)
        positives = ops.maximum(ops.sum(ops.cast(is_positive, "float32")), 1.0)
        return (ops.sum(found) + ops.sum(boxes)) / positives / 4


class RunningMean(layers.Layer):
    def build(self, shape):
        self.mean = self.add_weight(shape[1:], "zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.mean.assign(0.5 * self.mean + 0.5 * ops.mean(x, axis=0))
        return x - self.mean


class WithState(Stock):
    def __init__(self):
        super().__init__(RunningMean(), layers.SpectralNormalization(layers.Dense(3)))


class Quantizer(layers.Layer):
    """A codebook that moves to the mean of the rows that chose each code."""

    def build(self, shape):
        self.codes = self.add_weight((3, shape[-1]), "random_normal", trainable=False)

    def call(self, x, training=False):
        choice = ops.one_hot(ops.argmin(ops.sum((x[:, None] - self.codes) ** 2, -1), 1), 3)
        nearest = choice @ self.codes
        self.add_loss(mse(x, ops.stop_gradient(nearest)))
        if training:
            means = ops.transpose(choice) @ x / (ops.sum(choice, 0)[:, None] + 1)
            self.codes.assign(0.5 * self.codes + 0.5 * means)
        return x + ops.stop_gradient(nearest - x)


class VqVae(Stock):
    def __init__(self):
        super().__init__(Quantizer())


def dice(y, y_pred):
    y, y_pred = ops.sigmoid(y), ops.sigmoid(y_pred)
    return 2 * ops.sum(y * y_pred) / (ops.sum(y) + ops.sum(y_pred))


def pearson(y, y_pred):
    y, y_pred = (t - ops.mean(t) for t in (ops.relu(y - 1), y_pred))
    return ops.sum(y * y_pred) / ops.sqrt(ops.sum(y**2) * ops.sum(y_pred**2))


class BatchMetrics(Stock):
    @staticmethod
    def arguments():
        return {**Stock.arguments(), "metrics": [dice, pearson, keras.metrics.R2Score()]}


class Texts(Stock):
    """Short texts first, and a mean over the batch's longest."""

    def __init__(self):
        words = layers.TextVectorization(vocabulary=list("abc"))
        super().__init__(body=[words, layers.Embedding(5, 2)])

    @staticmethod
    def data():
        texts = [" ".join(rng(i).choice(list("abc"), 1 + i // 2)) for i in range(ROWS)]
        return tf.constant(texts), regression()[1]

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return mse(y, layers.GlobalAveragePooling1D()(y_pred))


OWN_STEPS = [
    *(Own, Vae, Gan, WassersteinGan, Distiller, SimClr, Diffusion, Dino, Moco, BarlowTwins),
    *(ClippedByHand, SharpnessAware, Adversarial, MixUp, HardestHalf, SkipsOutliers, ForReplicas),
    *(PhysicsInformed, LabelledOnly),
]
STOCK_STEPS = [
    *(MaskedMean, LossOnTheSpot, Ctc, Experts, Detector, WithState, VqVae, BatchMetrics, Texts)
]
MIX_ROWS = [SimClr, Moco, MixUp, HardestHalf]
DRAW = [Vae, Gan, WassersteinGan, SimClr, Diffusion, MixUp]


class Graphs(keras.Model):
    """Atoms, each with the number of its graph, and one label for each graph."""

    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(1)

    def call(self, inputs):
        atoms, edges, graph = (inputs[name] for name in ("atoms", "edges", "graph"))
        heard = ops.take(atoms, edges[:, 0], axis=0)
        atoms += ops.segment_sum(heard, edges[:, 1], ops.shape(atoms)[0])
        return self.dense(ops.segment_sum(ops.tanh(atoms), graph, ops.shape(inputs["sizes"])[0]))


def graphs(count=10):
    def one(seed):
        random, size = rng(seed), 2 + seed % 3
        atoms = random.normal(size=(size * 3 + seed % 2, 6)).astype("float32")
        graph = np.minimum(np.arange(len(atoms)) // 3, size - 1).astype("int32")
        edges = random.integers(0, len(atoms), (8, 2)).astype("int32")
        return {
            "atoms": atoms,
            "edges": edges,
            "graph": graph,
            "sizes": np.bincount(graph).astype("int32"),
        }, atoms[:size, :1]

    return [one(seed) for seed in range(count)]
