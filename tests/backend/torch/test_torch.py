"""What the wrapper does on PyTorch alone. The shared tests have the rest."""

import pathlib
import sys

import keras
import numpy as np
import pytest
import torch
from reference import FLOAT32, cut, error, finish, mlp, regression, start_python, train_reference
from torch.utils._python_dispatch import TorchDispatchMode

import keras_accum
from keras_accum import AccumulatingOptimizer

WINDOWS = ((5, 2, 4), (3, 6))


def inner():
    rate = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.5)
    return keras.optimizers.AdamW(rate, weight_decay=0.3, global_clipnorm=0.2)


def loop(model, optimizer, batches, call=None):
    for x, y in batches:
        model.zero_grad()
        loss = keras.losses.MeanSquaredError()(y, (call or model)(torch.as_tensor(x)))
        optimizer.scale_loss(loss).backward()
        weights = model.trainable_weights
        optimizer.apply([weight.value.grad for weight in weights], weights, weight=len(x))
    optimizer.flush()


def assert_is_reference(weights, windows=WINDOWS):
    reference = train_reference(mlp, regression(), windows, inner, loss="mse")
    assert error(weights, reference.get_weights(), reference.start) <= FLOAT32


@pytest.mark.parametrize("scale", [lambda own: own, keras.optimizers.LossScaleOptimizer])
@pytest.mark.each_value
def test_a_custom_loop(scale):
    model = mlp()
    loop(model, AccumulatingOptimizer(scale(inner()), 3), cut(regression(), sum(WINDOWS, ())))
    assert_is_reference(model.get_weights())


@pytest.mark.parametrize("options", [{"micro_batch_size": 2}, {"accumulation_steps": 2}], ids=str)
@pytest.mark.each_value
def test_what_needs_a_trace_names_the_option_that_does_not(options):
    with pytest.raises(RuntimeError, match="hold_batches=False"):
        keras_accum.accumulate(mlp(), **options)


# Each process has half of each batch, or with `no_sync` any share of it.
SHARES = {
    "each time": ((2, 2), (1, 1), (3, 3), (2, 2)),
    "no_sync": ((3, 1), (1, 1), (2, 4), (1, 3)),
}


def test_distributed_data_parallel(tmp_path):
    finish(*(start_python(__file__, rank, tmp_path, GLOO_SOCKET_IFNAME="lo") for rank in range(2)))
    for way in SHARES:
        first, second = (list(np.load(tmp_path / f"{way}{rank}.npz").values()) for rank in range(2))
        assert_is_reference(first, ((4, 2, 6), (4,)))
        np.testing.assert_equal(first, second)


def work(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for way, shares in SHARES.items():
        keras.utils.set_random_seed(0)
        model, optimizer, exchanges = mlp(), AccumulatingOptimizer(inner(), 3), []
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        batches = cut(regression(), sum(shares, ()))[rank::2]
        if way == "no_sync":
            parallel.register_comm_hook(
                None, lambda state, bucket, own=exchanges: own.append(bucket)
            )
            with optimizer.no_sync(parallel):
                loop(model, optimizer, batches, parallel)
            assert not exchanges
        else:
            loop(model, optimizer, batches, parallel)
        np.savez(folder / f"{way}{rank}.npz", *model.get_weights())


if __name__ == "__main__":
    work(int(sys.argv[1]), pathlib.Path(sys.argv[2]))


def test_nothing_needs_float64_which_a_mac_lacks():
    seen = set()

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            seen.add(getattr(result, "dtype", None))
            return result

    with Noting():
        model = mlp()
        model.compile(AccumulatingOptimizer("adam", 2, skip_nonfinite=True), "mse")
        model.fit(*regression(12), batch_size=4, verbose=0)
    assert torch.float32 in seen and torch.float64 not in seen
