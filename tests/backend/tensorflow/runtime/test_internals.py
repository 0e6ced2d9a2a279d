"""What the library relies on behind each private name of Keras and TensorFlow."""

import ast
import inspect
import pathlib
import threading

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers
from reference import assert_close, assert_same, dataset, mlp, regression

import keras_accum
from keras_accum._support import keras_internals
from keras_accum._support.hooks import intercept
from keras_accum.backend.tensorflow.graph.traced_ops import Copy
from keras_accum.backend.tensorflow.runtime import distribute, keras_on_tf, tf_internals

pytestmark = pytest.mark.each_value


def ids(items):
    return [id(item) for item in items]


PACKAGE = pathlib.Path(keras_accum.__file__).parent


PRIVATE = [pathlib.Path(module.__file__) for module in (keras_internals, keras_on_tf, tf_internals)]


def test_each_name_is_called_by_a_test_here():
    nodes = [node for path in PRIVATE for node in ast.parse(path.read_text()).body]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    used = {
        node.attr
        for node in ast.walk(ast.parse(pathlib.Path(__file__).read_text()))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in {p.stem for p in PRIVATE}
    }
    assert len(own) > 40 and {name for name in own - used if not name.startswith("_")} == set()


def test_no_other_module_uses_private_names():
    """Beside imports, that is any private attribute which the package does not define itself."""
    trees = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
    inside = [*PRIVATE, PACKAGE / "backend/jax/internals.py"]  # JAX's tests hold that one.
    outside = [n for p, tree in trees.items() if p not in inside for n in ast.walk(tree)]
    imports = " ".join(
        ast.unparse(n) for n in outside if isinstance(n, ast.Import | ast.ImportFrom)
    )
    assert not [name for name in ("keras.src", "tensorflow.python", "._src") if name in imports]
    stored = [n for n in outside if isinstance(getattr(n, "ctx", None), ast.Store)]
    defined = {getattr(n, "attr", None) or getattr(n, "id", None) for n in stored}
    defined |= {node.name for node in outside if isinstance(node, ast.FunctionDef)} | {"_replace"}
    read = {node.attr for node in outside if isinstance(node, ast.Attribute)}
    private = {name for name in read if name.startswith("_") and not name.endswith("__")}
    assert private - defined <= {"_fields"} and "__internal__" not in read


def test_a_hook_on_a_base_class_is_reached_by_super():
    class Twice(layers.Identity):
        def call(self, x):
            return 2 * super().call(x)

    layer = Twice()
    with intercept(layer, "call", lambda original, x: original(x) + 1, layers.Identity):
        assert layer.call(1) == 4
    assert (type(layer), layer.call(1)) == (Twice, 2)


def test_a_hook_serves_one_thread_and_is_undone_on_error():
    layer, seen = layers.Identity(), []
    with pytest.raises(KeyError), intercept(layer, "call", lambda original, x: original(x) + 1):
        thread = threading.Thread(target=lambda: seen.append(layer.call(1)))
        thread.start()
        thread.join()
        seen.append(layer.call(1))
        raise KeyError
    assert (seen, type(layer), layer.call(1)) == ([1, 2], layers.Identity, 1)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_in_xla(jit_compile):
    assert bool(tf.function(tf_internals.in_xla, jit_compile=jit_compile)()) == jit_compile


def test_strategies(mirrored):
    with mirrored.scope():
        model, optimizer = mlp(), optimizers.SGD()
    variable = model.weights[0]
    assert keras_on_tf.strategy_of_model(model) is mirrored
    assert keras_on_tf.strategy_of_optimizer(optimizer) is mirrored
    assert keras_on_tf.strategy_of_variable(variable) is mirrored
    assert keras_on_tf.strategy_of_variable(mlp().weights[0]) is None
    assert distribute.is_default(keras_on_tf.strategy_of_model(mlp()))
    assert distribute.is_default(keras_on_tf.strategy_of_optimizer(optimizers.SGD()))
    copies = [variable, *keras_on_tf.tf_variable(variable).values]
    assert len({keras_internals.variable_key(optimizer, copy) for copy in copies}) == 1
    assert tf_internals.replicas_of(mirrored) == 2
    assert tf_internals.container_of(copies[2]) is variable.value
    assert tf_internals.variable_behind(copies[2].handle) is copies[2]
    keras_on_tf.leave_strategy(model)
    assert model.distribute_strategy.num_replicas_in_sync == 1


def test_a_trace_that_sees_one_device(mirrored):
    with mirrored.scope():
        variable = tf.Variable(1.0)

        def step():
            with tf_internals.tracing_afresh(), tf_internals.without_strategy():
                assert not tf.distribute.has_strategy()
                variable.assign_add(1.0)

        tf.function(step, autograph=False)()
    assert_same(variable.values, [2, 1])


def test_a_variable_that_is_made_without_lifting_costs_no_second_trace():
    made = []

    def step():
        with tf.init_scope(), tf_internals.without_lifting():
            made.append(tf.Variable(2.0))
        return made[0] + 1

    assert (float(tf.function(step, autograph=False)()), len(made)) == (3, 1)


def test_what_fit_and_clone_model_are_about_to_do(tmp_path):
    class Asked(keras.Sequential):
        def get_compile_config(self):
            clones.append(keras_internals.clone_in_the_making(self))
            return super().get_compile_config()

    model, clones = Asked(mlp().layers), []
    model.build((None, 4))
    model.compile("sgd", "mse")
    clone = keras.models.clone_model(model)
    assert clones == [clone] * clone.compiled and model.get_compile_config() and clones[-1] is None
    assert not keras_internals.was_restored(model)
    assert "_initial_epoch" in inspect.getsource(keras.callbacks.BackupAndRestore)


def test_optimizer_state():
    variables = [keras.Variable([1.0]), keras.Variable([2.0])]
    adam = optimizers.Adam(use_ema=True, ema_overwrite_frequency=1, ema_momentum=0.5)
    with keras_internals.averages_overwrite_locally(adam):
        for _ in range(2):
            adam.apply([tf.zeros(1), tf.ones(1)], variables)
    assert ids(keras_internals.optimized_variables(adam)) == ids(variables)
    slots = [keras_on_tf.slot(adam, name, variables[1]) for name in ("momentums", "velocities")]
    assert_close(slots, [[0.19], [0.001999]])
    assert_same(*zip(*keras_internals.averages(adam), strict=True))
    assert len(keras_internals.averages(adam)) == 2 and not keras_internals.averages(
        optimizers.SGD()
    )
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        gradients, kept = keras_internals.drop_missing(adam, [None, 1], variables)
    assert (list(gradients), ids(kept)) == ([1], ids(variables[1:]))


def test_a_saveable_gets_its_own_group(tmp_path):
    class Extra(keras_internals.Saveable):
        def save_own_variables(self, store):
            store["answer"] = np.array(42)

    model = mlp()
    model.extra = Extra()
    model.save_weights(tmp_path / "model.weights.h5")
    with h5py.File(tmp_path / "model.weights.h5") as file:
        assert file["extra/vars/answer"][()] == 42


def test_layers():
    dropout, normalization = layers.Dropout(0.5), layers.Normalization(axis=1)
    model = keras.Sequential(
        [keras.Input((2, 3)), keras.Sequential([dropout, dropout]), normalization]
    )
    assert ids(keras_internals.all_layers(model)).count(id(dropout)) == 1
    assert keras_internals.seed_generators(dropout) == [dropout.seed_generator]
    assert ids(keras_internals.seed_states(model)) == [id(dropout.seed_generator.state)]
    assert tuple(keras_internals.normalized_axes(normalization)) == (0, 2)
    keras.random.normal((1,))
    before = keras_internals.global_seeds()[0].numpy()
    keras.random.normal((1,))
    assert (keras_internals.global_seeds()[0].numpy() != before).any()


def test_batch_normalization_takes_its_moments_from_one_place():
    layer, x = layers.BatchNormalization(epsilon=0.0), tf.constant([[1.0], [5.0]])

    def hook(original, inputs, mask):
        assert_same(original(inputs, mask), [[3], [4]])
        return tf.ones(1), tf.fill([1], 16.0)

    with keras_internals.intercept_moments(layer, hook):
        assert_close([layer(x, training=True)], [[[0], [1]]])


@pytest.mark.parametrize("training", [False, True])
def test_calls(training):
    class Probe(keras.Model):
        def call(self, x, training=None):
            self.add_loss(x[0])
            return training

    model = Probe()
    assert keras_internals.call_model(model, tf.ones(1), training) is training
    assert_same(model.losses, [1])
    keras_internals.own_losses(model).clear()
    assert not model.losses


def test_masks_and_weights():
    values, mask, weights = tf.ones(2), tf.constant([True, False]), tf.constant([2.0, 3.0])
    keras_internals.set_mask(values, mask)
    assert keras_internals.get_mask(values) is mask
    loss = keras.losses.MeanSquaredError(reduction="mean_with_sample_weight")
    assert_same([keras_internals.masked_weights(loss, weights, mask)], [[2, 0]])


def test_compiled_losses():
    x = keras.Input((1,))
    model = keras.Model(x, [layers.Dense(1, kernel_regularizer="l2", name=n)(x) for n in "ab"])
    model.compile(loss=["mse", "mae"])
    zero, two, seen = tf.zeros((1, 1)), tf.fill((1, 1), 2.0), []
    with (
        keras_internals.visiting_compiled_losses(model, seen.append),
        keras_internals.intercept_regularizers(
            model, lambda original: [tf.constant(10.0) for _ in original()]
        ),
    ):
        assert keras_internals.compute_loss(model, zero, [zero, zero], [two, two], None, True) == 26
    assert [float(loss(zero, two)) for loss in seen] == [4, 2]
    assert [t.name for t in keras_internals.loss_trackers(model)] == ["loss", "a_loss", "b_loss"]
    model.extra = {"own": keras.losses.Huber()}
    assert keras_internals.attributes_of_type(model, keras.Loss) == [model.extra["own"]]


def test_metrics():
    model = mlp()
    model.own = keras.metrics.Sum()
    model.compile(loss="mse", metrics=["mae"])
    keras_internals.build_for(model, regression())
    assert not model.optimizer.built
    y, seen = tf.ones((3, 2)), []
    keras_internals.visit_compiled_metrics(model, y, -y, lambda *given: seen.append(given))
    ((metric, *tensors),) = seen
    assert_same(keras_internals.metric_values(metric, *tensors), [[2, 2, 2]])
    assert keras_internals.logs_as_list(model, {"mae": 2, "loss": 1}) == [1, 2]
    assert set(ids(model.own.variables)) <= set(ids(keras_internals.metric_variables(model)))


def test_fit_builds_through_the_method_that_is_replaced(mirrored):
    class Net(keras_on_tf.ModelBase, keras.Sequential):
        pass

    assert "_maybe_symbolic_build" in inspect.getsource(keras.Model.fit)
    with mirrored.scope():
        model = Net([layers.Dense(2)])
        model.compile("sgd", "mse")
    model.fit(dataset(regression(), (7,)), verbose=0, shuffle=False)
    assert model.optimizer.iterations.numpy() == 1


def test_copies():
    model, (x, y), adam = mlp(), regression(), optimizers.Adam()
    model.compile("sgd", "mse", loss_weights=2.0, metrics=["mae"])
    twin = keras_internals.copy_as(model, type(model))
    keras_internals.set_optimizer(twin, adam)
    names = [m.get_compile_config()["optimizer"] for m in (model, twin)]
    assert "SGD" in str(names[0]) and names[1]["class_name"] == "Adam"
    assert ids(twin.weights) == ids(model.weights)
    assert_close(twin.test_on_batch(x, y), model.test_on_batch(x, y))
    assert_same(keras_internals.unpickle_model(*mlp().__reduce__()[1]).input_shape, (None, 4))


def test_a_stock_model_has_no_attribute_of_the_users_that_refers_to_it():
    model = mlp()
    model.compile("sgd", "mse")
    model.fit(*regression(), verbose=0)
    model.own = 1
    attributes = keras_internals.users_attributes(model)
    assert attributes["own"] == 1 and not any(map(inspect.isroutine, attributes.values()))


def test_layout_of():
    assert keras_internals.layout_of(keras.Variable(1.0)) == {}


def test_data_adapter():
    adapter = keras_internals.data_adapter(np.arange(5), 2)
    batches = adapter.get_tf_dataset()
    assert adapter.num_batches == 3
    assert_same(tf.nest.flatten(list(batches)), [[0, 1], [2, 3], [4]])


def traced(function, *arguments):
    return tf.function(function, autograph=False).get_concrete_function(*arguments)


def only(function, kind):
    (op,) = (op for op in function.graph.get_operations() if op.type.endswith(kind))
    return op


def test_autograph():
    def sign(x):
        return 1 if x > 0 else -1

    function = traced(tf_internals.with_autograph(sign), tf.constant(-2.0))
    assert int(function(tf.constant(-2.0))) == -1
    assert __file__ in [frame.filename for frame in only(function, "Greater").traceback]


def test_an_input_that_python_gives_at_each_call():
    calls, zero = [], tf.constant(0.0)

    def branch():
        tf_internals.before_each_call(lambda: calls.append(1) or zero, zero)

    step = tf.function(lambda: tf.cond(zero < 1, branch, lambda: None))
    step()
    before = len(calls)
    step()
    assert len(calls) == before + 1


def test_ops_can_be_copied_with_their_functions():
    def step(x):
        return tf.cond(x > 0, lambda: tf.function(tf.sin)(x), lambda: x)

    op = only(traced(step, tf.constant(1.0)), "If")
    assert not tf_internals.is_function(op)
    other, taken = tf_internals.called_functions(op.node_def.attr)
    assert len(tf_internals.function_graph(op, other.name, op.inputs[1:]).inputs) == 1

    def cosine(node):
        node.op = node.op.replace("Sin", "Cos")

    def copy(x):
        attributes = dict(op.node_def.attr)
        attributes["then_branch"].func.name = tf_internals.import_function(
            op.graph, taken.name, cosine
        )
        tf_internals.import_function(op.graph, other.name)
        return tf_internals.create_op(op.type, [x > 0, x], attributes, "copy").outputs[0]

    assert_close([traced(copy, tf.constant(1.0))(tf.constant(1.0))], [np.cos(1)])


def test_an_op_of_a_graph_runs_eagerly():
    op = only(traced(lambda x: tf.cumsum(x, reverse=True), tf.constant([0, 0])), "Cumsum")
    assert_same(tf_internals.run_eagerly(op, [[1, 2], 0]), [[3, 2]])


def test_reads_writes_and_their_order():
    first, second = tf.Variable(1.0), tf.Variable(2.0)

    def step():
        tf.cond(first > 0, lambda: second.assign(first + 0), lambda: 0.0)
        late = tf.no_op()
        tf_internals.run_after(late, tf.no_op("early"))
        assert [op.name for op in late.control_inputs] == ["early"]

    function = traced(step)
    (written,) = tf_internals.written_resources(only(function, "If"))
    outer = {id(inner): outer for outer, inner in function.graph.captures}[id(written)]
    assert float(tf_internals.variable_behind(outer).read_value()) == 2
    assert (
        tf_internals.variable_behind(
            tf.lookup.experimental.MutableHashTable("string", "int64", 0).resource_handle
        )
        is None
    )


def test_scratch_variables_are_each_calls_own():
    def step(x):
        handle = tf_internals.scratch_variable(x)
        tf.raw_ops.AssignAddVariableOp(resource=handle, value=1.0)
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=x.dtype)

    function = traced(step, tf.constant(0.0))
    assert [float(function(tf.constant(x))) for x in (1.0, 5.0)] == [2, 6]


def test_what_is_behind_a_python_function():
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.py_function(tf.sin, [x], "float32")
        return tape.gradient(y, x)

    function = traced(step, tf.constant(0.0))
    tokens = [op.get_attr("token") for op in function.graph.get_operations() if "PyFunc" in op.type]
    forward, backward = map(tf_internals.python_function, tokens)
    assert isinstance(forward, tf_internals.PythonFunction) and forward.is_differentiated
    assert (forward.gradient_of, backward.gradient_of) == (None, tokens[0])
    assert_close([forward.function(tf.ones(()))], [np.sin(1)])


def test_what_a_layer_holds_is_found_in_any_container():
    layer, held = keras.Layer(), [keras.optimizers.SGD() for _ in range(4)]
    layer.pair, layer.nested = (held[0], held[1]), {"a": [held[2], (held[3],)]}
    assert keras_internals.attributes_of_type(layer, keras.Optimizer) == held


def test_a_layer_may_hold_a_closed_file_or_a_cycle(tmp_path):
    np.savez(tmp_path / "table.npz", table=np.ones(2))
    layer, optimizer = keras.Layer(), keras.optimizers.SGD()
    with np.load(tmp_path / "table.npz") as file:
        layer.file = file
    cycle = vars(layer)["cycle"] = [optimizer]
    cycle.append(cycle)
    assert keras_internals.attributes_of_type(layer, keras.Optimizer) == [optimizer]


def test_a_model_traces_anew_once_its_traces_are_forgotten():
    model, (x, _) = mlp(), regression()
    first = model.predict(x, verbose=0)
    model.predict_step = lambda data: 2 * model(data)
    assert_same([model.predict(x, verbose=0)], [first])
    keras_internals.forget_traces(model)
    assert_same([model.predict(x, verbose=0)], [2 * first])


def test_it_is_known_whether_onednn_runs_a_convolution():
    v1 = tf.compat.v1
    with tf.Graph().as_default(), tf.device("CPU:0"), v1.Session() as session:
        x, ran = v1.placeholder("float32", (1, 4, 4, 1)), v1.RunMetadata()
        y = tf.nn.conv2d(x, tf.ones((2, 2, 1, 1)), 1, "SAME")
        session.run(y, {x: np.ones(x.shape)}, v1.RunOptions(output_partition_graphs=True), ran)
    ops = [node.op for graph in ran.partition_graphs for node in graph.node]
    assert tf_internals.uses_onednn() == any(op.startswith("_Mkl") for op in ops)


@pytest.mark.parametrize("rank", [2, 3])
def test_a_convolutions_gradients_have_kernels_without_a_workspace(rank):
    x, kernel = tf.random.normal((2, *[4] * rank, 1)), tf.random.normal((*[2] * rank, 1, 3))

    @tf.function
    def gradients(label):
        with tf.device("CPU:0"):
            found = tf.gradients(tf.nn.convolution(x, kernel, 2, "SAME") ** 2, [x, kernel])
            edit = label and (lambda definition: tf_internals.set_kernel(definition, label))
            return [Copy(own.op)(*own.op.inputs, edit=edit)[0] for own in found]

    assert_close(gradients("eigen_tensor"), gradients(None), 1e-3)
    if not tf_internals.uses_onednn():
        with pytest.raises(tf.errors.OpError, match="_kernel"):
            gradients("no such kernel")


def test_a_layer_is_called_as_time_distributed_calls_it():
    x = tf.ones((2, 3, 4))
    for layer in (layers.Dropout(0.999, seed=1), layers.ReLU()):
        theirs = layers.TimeDistributed(layer)(x, training=True)
        assert_same([keras_internals.call_directly(layer, x, True)], [theirs])
    assert keras_internals.takes_mask(layers.GRU(2)) and not keras_internals.takes_mask(layer)


def test_a_trace_captures_the_first_copy_of_a_variable(mirrored):
    with mirrored.scope():
        variable = keras.Variable(1.0)
        traced = tf.function(lambda: variable + 1).get_concrete_function()
    first = keras_on_tf.first_copy(variable)
    assert first is mirrored.experimental_local_results(variable.value)[0]
    assert keras_on_tf.handle_ids([variable, first]) == set(map(id, traced.captured_inputs))


def test_a_callback_without_a_count_of_checkpoints_is_left_alone():
    callback = keras.callbacks.Callback()
    before = dict(vars(callback))
    keras_internals.number_checkpoints_onwards(callback)
    assert vars(callback) == before


def test_a_custom_gradient_leads_to_its_function():
    def gradient(upstream):
        return -upstream

    function = traced(tf.custom_gradient(lambda x: (tf.sin(x), gradient)), tf.constant(0.0))
    assert tf_internals.custom_gradient_of(only(function, "IdentityN")) is gradient
    assert tf_internals.custom_gradient_of(only(function, "Sin")) is None
