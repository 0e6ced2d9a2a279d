"""The window on PyTorch. Its variables change in place, and autograd never sees them."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import keras
import torch

from keras_accum._support.aliases import Context, Tensor, Variable
from keras_accum.window import accumulator, runtime


class Runtime(runtime.Runtime):
    """One process's view.

    Attributes:
        group: The processes whose windows are to be added up. Without it, DistributedDataParallel
            has averaged each gradient already.
    """

    group: "torch.distributed.ProcessGroup" = None

    def read(self, variable: Variable) -> Tensor:
        return variable.value.detach().clone()

    def increase(self, variable: Variable, amount: Tensor) -> None:
        variable.value.add_(torch.as_tensor(amount, device=variable.value.device).detach())

    def dense(self, gradient: Tensor) -> Tensor:
        return keras.ops.convert_to_tensor(gradient).to_dense()

    def total(self, value: Tensor) -> Tensor:
        return self.exchange([value.clone()])[0]

    def gather(self, value: Tensor) -> Tensor:
        if self.group is None:
            return value
        parts = [torch.empty_like(value) for _ in range(self.group.size())]
        torch.distributed.all_gather(parts, value.contiguous(), self.group)
        return torch.cat(parts)

    def exchange(self, gradients: list[Tensor]) -> list[Tensor]:
        if self.group is None:
            return gradients
        packed = torch.nn.utils.parameters_to_vector(gradients)
        torch.distributed.all_reduce(packed, group=self.group)
        parts = packed.split([gradient.numel() for gradient in gradients])
        return list(map(torch.Tensor.view_as, parts, gradients))


class Accumulator(accumulator.Accumulator):
    runtime: Runtime

    def when_ready(self, gradients: Sequence[Tensor]) -> Context:
        return torch.no_grad()

    def close(self, certain: Collection[int]) -> None:
        with torch.no_grad():
            super().close(certain)

    def _update(
        self,
        gradients: Sequence[Tensor],
        variables: Sequence[Variable],
        had_gradient: Mapping[int, Tensor],
        then: Callable[[], None],
    ) -> None:
        # PyTorch's optimizers update all variables in one call, so the others must be left out.
        used = self.runtime.total(self.window.seen.value).nonzero().flatten().tolist()
        super()._update([gradients[i] for i in used], [variables[i] for i in used], {}, then)

    @contextlib.contextmanager
    def no_sync(self, model: torch.nn.Module) -> Iterator[None]:
        if not isinstance(model, torch.nn.parallel.DistributedDataParallel):
            raise TypeError(
                "`no_sync` takes the DistributedDataParallel that is around the model. Received: "
                f"{type(model).__name__}."
            )
        # It stays set, since a window may be open when the block ends.
        self.runtime.group = model.process_group
        with model.no_sync():
            yield
