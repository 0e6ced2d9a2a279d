import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import keras
import pytest
import tensorflow as tf

from keras_accum.plan import classify

# In tests, a rule that trips over its op is a failure.
classify.SURPRISES = ()
# Devices can only be set up before TensorFlow starts.
tf.config.set_visible_devices([], "GPU")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
# Tracing makes many objects, and each collection would visit all of TensorFlow's too.
gc.freeze()
gc.set_threshold(50_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow_on_two") and item.callspec.params["strategy"] == "two":
            item.add_marker("slow")


@pytest.fixture(scope="session")
def mirrored():
    """One for all tests: a second strategy's collectives can collide with the first one's."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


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
    """A step that loses its plan, or its analysis, could still pass a test that was meant for it."""
    yield
    if not request.node.get_closest_marker("untraceable"):
        notices = [record.getMessage() for record in caplog.get_records("call")]
        lost = [text for text in notices if "has no plan" in text or "cannot be analysed" in text]
        assert not [text for text in lost if "runs eagerly" not in text]
