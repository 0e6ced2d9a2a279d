import collections
import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import covering
import keras
import pytest
import tensorflow as tf

# From the environment, so that they reach the processes that tests start.
ON_GPU = bool(os.environ.get("KERAS_ACCUM_TEST_GPU"))
WITHOUT_MERGE_CALL = bool(os.environ.get("KERAS_ACCUM_TEST_NO_MERGE_CALL"))


def _two_devices():
    """They can only be set up before TensorFlow starts. Without a GPU, CPU:0 plays the host."""
    kind, logical = "GPU" if ON_GPU else "CPU", tf.config.LogicalDeviceConfiguration
    found = tf.config.list_physical_devices(kind)
    if not ON_GPU:
        tf.config.set_visible_devices([], "GPU")
        tf.config.set_logical_device_configuration(found[0], [logical()] * 3)
        return ["CPU:1", "CPU:2"]
    if len(found) == 1:
        tf.config.set_logical_device_configuration(found[0], [logical(memory_limit=2048)] * 2)
    tf.config.experimental.enable_tensor_float_32_execution(False)
    return ["GPU:0", "GPU:1"] if found else []


DEVICES = _two_devices()
# Tracing makes many objects, and each collection would visit all of TensorFlow's too.
gc.freeze()
gc.set_threshold(50_000)


def pytest_sessionstart():
    if not DEVICES:
        pytest.exit(
            "TensorFlow finds no GPU. Install `tensorflow[and-cuda]`, or run `make test`.", 1
        )


def pytest_addoption(parser):
    parser.addoption(
        "--all-combinations",
        action="store_true",
        help="run the whole product of each test's parameters, and not only all pairs",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    by_test = collections.defaultdict(list)
    for item in items:
        is_on_two = hasattr(item, "callspec") and item.callspec.params.get("strategy") == "two"
        if is_on_two or "mirrored" in item.fixturenames:
            item.add_marker("replicas")
        if is_on_two and item.get_closest_marker("slow_on_two"):
            item.add_marker("slow")
        if hasattr(item, "callspec"):
            by_test[item.function].append(item)
    if config.getoption("--all-combinations"):
        return
    left_out = set()
    for own in by_test.values():
        quick = covering.sample([item for item in own if not item.get_closest_marker("slow")])
        left_out |= set(own) - set(covering.cover(own, 2, quick))
        for item in set(own) - set(quick):
            item.add_marker("slow")
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def mirrored():
    """One for all tests: a second strategy's collectives can collide with the first one's."""
    strategy = tf.distribute.MirroredStrategy(DEVICES)
    if WITHOUT_MERGE_CALL:  # As under NCCL.
        strategy.extended._use_merge_call = lambda: False
    return strategy


@pytest.fixture(params=["one", "two"])
def strategy(request):
    return request.getfixturevalue("mirrored") if request.param == "two" else None


@pytest.fixture(autouse=True)
def _defaults():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")


@pytest.fixture
def float64():
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")


@pytest.fixture(autouse=True)
def _no_silent_fallback(request, caplog):
    """A step that loses its plan or its analysis could still pass a test that was meant for it."""
    yield
    if not request.node.get_closest_marker("untraceable"):
        notices = [record.getMessage() for record in caplog.get_records("call")]
        lost = [text for text in notices if "has no plan" in text or "cannot be analysed" in text]
        assert not [text for text in lost if "runs eagerly" not in text]


@pytest.fixture(autouse=True)
def _no_bug_of_ours(request, caplog):
    """A rule or a diagnosis that raises is only logged, and must fail the test all the same."""
    yield
    if not request.node.get_closest_marker("with_a_bug"):
        records = [r for r in caplog.get_records("call") if r.name == "keras_accum" and r.exc_info]
        for record in records:
            raise AssertionError(record.getMessage()) from record.exc_info[1]
