"""Shampoo (Gupta, Koren and Singer, 2018), reduced to what pays on small convolutions in a short run.

It is written here because torch has no Shampoo, and its Muon takes only matrices and twice the time.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
COVARIANCE_INTERVAL_STEPS = 2
ROOT_INTERVAL_STEPS = 20
EARLY_ROOT_STEPS = (2, 6)  # the first covariances change quickly
UPDATE_RMS = 0.3  # relative to the learning rate: about that of AdamW's updates, so that one rate suits both
MIN_EIGENVALUE = 1e-5  # relative to the largest
NEWTON_SCHULZ_ITERATIONS = 18  # enough to converge from MIN_EIGENVALUE
MAX_IMAGE_CHANNELS = 3


class Shampoo(torch.optim.AdamW):
    """Whiten the updates of parameter groups marked `whiten` over their input and output channels.

    Other groups get AdamW's updates. A step has two parts. `update_preconditioners` follows a schedule that the host
    keeps, and `update_parameters` launches the same kernels every time, so a CUDA graph can capture it. Neither
    synchronizes with a GPU.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Perform one optimization step, and return the loss that `closure` computes."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self.update_preconditioners()
        self.update_parameters()
        return loss

    @torch.no_grad()
    def update_preconditioners(self) -> None:
        """Accumulate the gradients' covariances, and recompute their inverse roots when they are due."""
        due_states = []
        for _, parameter, rows in self._iterate_whitened_parameters():
            state = self.state[parameter]
            if not state:
                state |= _create_state(rows, parameter.shape[1])
            step = int(state["step"])
            state["step"] = step + 1
            if step % COVARIANCE_INTERVAL_STEPS == 0:
                columns = rows.reshape(-1, len(state["right"]))
                state["left"].addmm_(rows, rows.T, beta=MOMENTUM)
                state["right"].addmm_(columns.T, columns, beta=MOMENTUM)
            if step % ROOT_INTERVAL_STEPS == 0 or step in EARLY_ROOT_STEPS:
                due_states.append(state)
        _update_roots(due_states)

    @torch.no_grad()
    def update_parameters(self) -> None:
        """Apply the gradients, with the present preconditioners."""
        for group, parameter, rows in self._iterate_whitened_parameters():
            state = self.state[parameter]
            state["momentum"].lerp_(rows, 1 - MOMENTUM)
            update = state["left_root"] @ rows.lerp(state["momentum"], MOMENTUM)  # Nesterov momentum
            update = update.view(-1, len(state["right"])) @ state["right_root"]
            update *= group["lr"] * UPDATE_RMS * update.numel() ** 0.5 / (update.norm() + 1e-20)
            weight = parameter.movedim(1, -1)
            weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.view(weight.shape))
        all_groups = self.param_groups
        self.param_groups = [group for group in all_groups if not group.get("whiten")]
        try:
            super().step()
        finally:
            self.param_groups = all_groups

    def _iterate_whitened_parameters(self) -> Iterator[tuple[dict[str, Any], Tensor, Tensor]]:
        """Yield each parameter's group, the parameter, and its gradient with one row for each output channel."""
        for group in self.param_groups:
            if not group.get("whiten"):
                continue
            for parameter in group["params"]:
                if parameter.grad is not None:
                    yield group, parameter, parameter.grad.movedim(1, -1).reshape(len(parameter), -1)


def _create_state(rows: Tensor, in_channels: int) -> dict[str, Any]:
    # In a first layer, neighboring pixels are as correlated as the colors, so both are whitened together.
    right_size = in_channels if in_channels > MAX_IMAGE_CHANNELS else rows.shape[1]
    state: dict[str, Any] = {"step": 0, "momentum": torch.zeros_like(rows)}
    for side, size in (("left", len(rows)), ("right", right_size)):
        state[side] = rows.new_zeros(size, size)
        state[f"{side}_root"] = rows.new_zeros(size, size)
    return state


def _update_roots(states: list[dict[str, Any]]) -> None:
    """Recompute the inverse roots in place, in one batch for each matrix size."""
    pairs_by_size = defaultdict(list)
    for state in states:
        for side in ("left", "right"):
            pairs_by_size[len(state[side])].append((state[side], state[f"{side}_root"]))
    for pairs in pairs_by_size.values():
        covariances = torch.stack([covariance for covariance, _ in pairs])
        covariances = covariances.nan_to_num(0, 0, 0)  # a diverged run is reported through its loss
        compute_roots = compute_inverse_roots if covariances.is_cpu else approximate_inverse_roots
        for (_, root), new_root in zip(pairs, compute_roots(covariances), strict=True):
            root.copy_(new_root)


def compute_inverse_roots(covariances: Tensor) -> Tensor:
    """Return the damped inverse square root of each of (N, C, C) `covariances`, up to a constant factor."""
    values, vectors = torch.linalg.eigh(covariances)
    relative_values = (values / (values[:, -1:] + 1e-30)).clamp(min=MIN_EIGENVALUE)
    return (vectors * relative_values.rsqrt()[:, None]) @ vectors.mT


def approximate_inverse_roots(covariances: Tensor) -> Tensor:
    """As `compute_inverse_roots`, by the coupled Newton-Schulz iteration. On a GPU, `eigh` is slow and synchronizes."""
    if covariances.is_cuda:
        covariances = covariances.double()  # the iteration diverges if the user has enabled TF32
    identity = torch.eye(covariances.shape[-1], dtype=covariances.dtype, device=covariances.device)
    norms = torch.linalg.matrix_norm(covariances, keepdim=True)
    root = covariances / (norms + 1e-30) + MIN_EIGENVALUE * identity
    inverse_root = identity.expand_as(root)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        correction = torch.baddbmm(identity, inverse_root, root, beta=1.5, alpha=-0.5)
        root = root @ correction
        inverse_root = correction @ inverse_root
    return inverse_root
