"""Running the two halves of a batch concurrently on a CPU.

Threads that share one small convolution mostly wait for each other. With half of the batch each, they do not.
"""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from typing import Any, cast

import lightning as L
import torch
from torch import Tensor, nn

from roadseg.networks import get_stride
from roadseg.training.module import RoadSegmentationModule

MIN_BATCH_SIZE = 8  # batch norm needs a few crops in each half


def uses_random_numbers(network: nn.Module) -> bool:
    """Return whether `network` draws random numbers in training, as dropout does."""
    side_px = 2 * get_stride(network)
    with torch.random.fork_rng([]), torch.no_grad():
        state = torch.get_rng_state()
        deepcopy(network).train()(torch.zeros(2, 3, side_px, side_px))
        return not torch.equal(state, torch.get_rng_state())


class SplitBatchExecutor:
    """A differentiable stand-in for `network` that runs each half of a batch in a thread of its own.

    The loss sees the whole batch. Batch norm normalizes each half separately, also when torch has only one thread, so
    the objective does not depend on the thread count. Its running statistics are the mean of both halves'.
    """

    def __init__(self, network: nn.Module) -> None:
        # The replica shares the parameters but not the buffers, which both threads write.
        shared_parameters = {id(parameter): parameter for parameter in network.parameters()}
        self._networks = [network, deepcopy(network, shared_parameters)]
        self._parameters = list(network.parameters())
        self._module_pairs = list(zip(*(replica.modules() for replica in self._networks), strict=True))
        buffer_pairs = zip(*(replica.buffers() for replica in self._networks), strict=True)
        self._buffer_pairs = [pair for pair in buffer_pairs if pair[0].is_floating_point()]
        self._original_thread_count = torch.get_num_threads()
        thread_count = max(1, self._original_thread_count // 2)  # the calling thread keeps its count, for the optimizer
        worker_count = min(2, self._original_thread_count)
        self._pool = ThreadPoolExecutor(worker_count, initializer=torch.set_num_threads, initargs=(thread_count,))

    def __call__(self, images: Tensor) -> Tensor:
        """Return the network's logits for `images`."""
        if len(images) < MIN_BATCH_SIZE:
            return cast(Tensor, self._networks[0](images))
        for module, replica in self._module_pairs:
            if replica.training != module.training:  # a callback has frozen or unfrozen a layer
                replica.training = module.training
        trainable_parameters = [parameter for parameter in self._parameters if parameter.requires_grad]
        return cast(Tensor, _SplitBatchFunction.apply(self, images, *trainable_parameters))

    def close(self) -> None:
        """Stop the threads, and restore torch's thread count."""
        self._pool.shutdown()
        torch.set_num_threads(self._original_thread_count)

    def compute_half_logits(self, images: Tensor) -> list[Tensor]:
        """Return the logits of each half of `images`, each with an autograd graph of its own."""
        use_autocast = torch.is_autocast_enabled("cpu")  # a thread does not inherit it

        def run_half(network: nn.Module, half: Tensor) -> Tensor:
            with torch.autocast("cpu", enabled=use_autocast):
                return cast(Tensor, network(half))

        return list(self._pool.map(run_half, self._networks, images.chunk(2)))

    def compute_gradients(
        self, half_logits: list[Tensor], logit_gradients: Tensor, parameters: tuple[Tensor, ...]
    ) -> list[Tensor]:
        """Backpropagate through both halves, and return the summed gradient of each of `parameters`."""

        def run_half(logits: Tensor, gradients: Tensor) -> tuple[Tensor, ...]:
            return torch.autograd.grad(logits, parameters, gradients, materialize_grads=True)

        first, second = self._pool.map(run_half, half_logits, logit_gradients.chunk(2))
        for buffer, replica_buffer in self._buffer_pairs:  # only now, because the backward pass reads them
            replica_buffer.copy_(buffer.lerp_(replica_buffer, 0.5))
        return list(map(torch.add, first, second))


class _SplitBatchFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, executor: SplitBatchExecutor, images: Tensor, *parameters: Tensor) -> Tensor:
        ctx.executor, ctx.parameters = executor, parameters
        ctx.half_logits = executor.compute_half_logits(images)
        return torch.cat(ctx.half_logits)

    @staticmethod
    def backward(ctx: Any, logit_gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.executor.compute_gradients(ctx.half_logits, logit_gradients, ctx.parameters)


class SplitBatches(L.Callback):
    """Train through a `SplitBatchExecutor` on a CPU. Networks with dropout are left alone, to stay reproducible."""

    def __init__(self) -> None:
        self._executor: SplitBatchExecutor | None = None

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Install the executor."""
        module = cast(RoadSegmentationModule, pl_module)
        if module.device.type == "cpu" and not uses_random_numbers(module.network):
            self._executor = module.training_forward = SplitBatchExecutor(module.network)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Remove the executor."""
        if self._executor:
            self._executor.close()
            self._executor = cast(RoadSegmentationModule, pl_module).training_forward = None

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        """Remove the executor."""
        self.on_train_end(trainer, pl_module)
