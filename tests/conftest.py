import collections
import contextlib
import gc
import importlib
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import covering
import keras
import pytest

BACKEND = keras.backend.backend()
# From the environment, so that they reach the processes that tests start.
ON_GPU = bool(os.environ.get("KERAS_ACCUM_TEST_GPU"))
WITHOUT_MERGE_CALL = bool(os.environ.get("KERAS_ACCUM_TEST_NO_MERGE_CALL"))

# What is not for this backend. The plan knows none, so one run of its tests is enough.
collect_ignore = [f"backend/{name}" for name in {"tensorflow", "jax", "torch"} - {BACKEND}]
if BACKEND != "tensorflow":
    collect_ignore += ["plan", "released/test_first_release.py", "released/test_second_release.py"]
    collect_ignore += [
        f"end_to_end/test_{name}.py" for name in ("examples", "interruptions", "workers")
    ]
if BACKEND == "torch":
    collect_ignore += [
        "released",
        "inspection",
        "training/test_held.py",
        "training/test_memory_limit.py",
    ]


def _add_xla_flag(flag):
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_{flag}"


def _tensorflow_devices():
    """They can only be set up before TensorFlow starts. Without a GPU, CPU:0 plays the host."""
    import tensorflow as tf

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


def _jax_devices():
    import jax

    jax.config.update("jax_default_matmul_precision", "highest")
    if not ON_GPU:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 4)
        jax.config.update("jax_disable_most_optimizations", True)
        if jax.__version_info__ < (0, 11):  # Its older code generator takes half the time.
            _add_xla_flag("cpu_use_fusion_emitters=false")
    return [device for device in jax.devices() if (device.platform == "gpu") == ON_GPU]


def _torch_devices():
    import torch

    # `jit_compile` still traces, but no C++ is compiled, which takes minutes.
    torch.compiler.set_stance(force_backend="aot_eager")
    return ["cpu"]


if not ON_GPU:  # These tests compile much and run little.
    _add_xla_flag("backend_optimization_level=0")
    _add_xla_flag("cpu_parallel_codegen_split_count=1")
DEVICES = {"tensorflow": _tensorflow_devices, "jax": _jax_devices, "torch": _torch_devices}[
    BACKEND
]()
# Tracing makes many objects, and each collection would visit all of TensorFlow's too.
gc.freeze()
gc.set_threshold(50_000)


def pytest_sessionstart(session):
    if not DEVICES:
        pytest.exit(f"The backend {BACKEND} finds no GPU. Install its build for CUDA.", 1)
    if BACKEND == "jax":
        # Many tests compile the same reference, and all processes the same small ops.
        config = importlib.import_module("jax").config
        config.update("jax_compilation_cache_dir", str(session.config.cache.mkdir("jax")))
        config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_addoption(parser):
    parser.addoption(
        "--share",
        default="0/1",
        metavar="TURN/PARTS",
        help="divide the cases into so many parts, and run the one whose turn it is",
    )


def _is_for_this_backend(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    needs_strategy = params.get("strategy") == "two" or "mirrored" in item.fixturenames
    if BACKEND != "tensorflow" and (needs_strategy or item.get_closest_marker("tensorflow")):
        return False
    return BACKEND != "torch" or params.get("mode", "wrapper") in ("wrapper", "streamed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except RuntimeError as error:
        if BACKEND == "torch" and "which the PyTorch backend does not give" in str(error):
            pytest.skip("PyTorch has only the wrapper and the stream.")
        raise


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    items[:] = filter(_is_for_this_backend, items)
    _mark(items)
    yield  # Here pytest selects by the marks.
    items[:] = covering.share(items, *map(int, config.getoption("--share").split("/")))


def _mark(items):
    by_test = collections.defaultdict(list)
    for item in items:
        is_on_two = hasattr(item, "callspec") and item.callspec.params.get("strategy") == "two"
        if is_on_two or "mirrored" in item.fixturenames:
            item.add_marker("replicas")
        if is_on_two and item.get_closest_marker("slow_on_two"):
            item.add_marker("slow")
        if not is_on_two and item.get_closest_marker("always_on_one"):
            item.add_marker("always")
        if hasattr(item, "callspec"):
            by_test[item.function].append(item)
    for own in by_test.values():
        quick = covering.sample([item for item in own if not item.get_closest_marker("slow")])
        for item in set(own) - set(quick):
            item.add_marker("slow")


@pytest.fixture(scope="session")
def mirrored():
    """One for all tests: a second strategy's collectives can collide with the first one's."""
    import tensorflow as tf

    strategy = tf.distribute.MirroredStrategy(DEVICES)
    if WITHOUT_MERGE_CALL:  # As under NCCL.
        strategy.extended._use_merge_call = lambda: False
    return strategy


@pytest.fixture
def data_parallel():
    """Two devices on JAX."""
    if len(DEVICES) < 2:
        pytest.skip("It needs two devices.")
    with keras.distribution.DataParallel(devices=keras.distribution.list_devices()[:2]).scope():
        yield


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
    with contextlib.ExitStack() as stack:
        if BACKEND == "jax":
            stack.enter_context(importlib.import_module("jax").enable_x64())
        keras.config.set_floatx("float64")
        keras.config.set_dtype_policy("float64")
        yield


@pytest.fixture(autouse=True)
def _no_silent_fallback(request, caplog):
    """A step that loses its plan could still pass a test that was meant for it."""
    yield
    if not request.node.get_closest_marker("untraceable"):
        notices = [record.getMessage() for record in caplog.get_records("call")]
        assert not [text for text in notices if "cannot be traced" in text]


@pytest.fixture(autouse=True)
def _no_bug_of_ours(request, caplog):
    """A rule that raises is only logged, and must fail the test all the same."""
    yield
    if not request.node.get_closest_marker("with_a_bug"):
        records = [r for r in caplog.get_records("call") if r.name == "keras_accum" and r.exc_info]
        for record in records:
            raise AssertionError(record.getMessage()) from record.exc_info[1]
