"""Hold a mixer's fast kernel to its plain form, on the device and at the sizes of a run."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from satlab.errors import summarise
from satlab.evaluation.audit.causality import randomise_zeros
from satlab.kernels.fla import fla_delta_rule, fla_scan
from satlab.kernels.flex import flex
from satlab.model import Context, ModelSpec
from satlab.model.context import make_context
from satlab.model.init import global_seed, initialise
from satlab.model.kernels import NO_KERNELS, Kernels
from satlab.model.mixers import MIXERS
from satlab.model.mixers.delta_rule import delta_rule
from satlab.model.mixers.scan import scan
from satlab.model.part import build
from satlab.runtime import hardware
from satlab.spec.config import Precision

GPU_KERNELS = Kernels(attention=flex, scan=fla_scan, delta_rule=fla_delta_rule)
KERNEL_NAMES = {"attention": "flex", "scan": "fla", "delta_rule": "fla"}  # by slot
PLAIN = "torch"  # the name under which the plain form is recorded
ROWS, MAX_TOKENS = 2, 4096
# The relative error allowed in a whole tensor. A single token may be `TOKEN_FACTOR` times as far.
TOLERANCE: dict[Precision, float] = {"32-true": 1e-3, "bf16-mixed": 0.03}
TOKEN_FACTOR = 3
INSTALL_FLA = "Install satlab's cuda extra, with `pip install '.[cuda]'` in its checkout."


class Trial(NamedTuple):
    run: Callable[[Context], Tensor]
    inputs: dict[str, Tensor]  # whose gradients are compared


@dataclass(frozen=True)
class KernelCheck:
    mixer: str
    kernel: str  # flex or fla, or PLAIN if the mixer has no use for either
    error: float = 0.0
    fault: str | None = None
    cure: str = ""

    @property
    def used(self) -> str:
        return PLAIN if self.fault else self.kernel


def kernels_for(device: torch.device) -> Kernels:
    return GPU_KERNELS if device.type == "cuda" else NO_KERNELS


@cache  # a sweep's seeds share the result
def check_kernel(
    kernels: Kernels,
    spec: ModelSpec,
    mixer: str,
    seq_len: int,
    packed: bool,
    device: torch.device,
    precision: Precision,
) -> KernelCheck:
    """Compares the output and every gradient. Any error in the kernel counts as its fault."""
    length, called = min(seq_len, MAX_TOKENS), []

    def noted(name: str, kernel: Callable[..., Tensor] | None) -> Callable[..., Tensor] | None:
        def call(*arguments: Any) -> Tensor:
            assert kernel
            called.append(name)
            return kernel(*arguments)

        return call if kernel else None

    def results(own: Kernels) -> dict[str, Tensor]:
        with hardware.autocast(device, precision):
            output = trial.run(context._replace(kernels=own)).float()
        weights = _drawn(output.shape, device, seed=1).detach()
        inputs = list(trial.inputs.values())
        gradients = torch.autograd.grad(output, inputs, weights, materialize_grads=True)
        names = (f"the gradient of {name}" for name in trial.inputs)
        return {"the output": output.detach(), **dict(zip(names, gradients, strict=True))}

    trial = _trial(spec, mixer, length, device)
    documents = _documents(length).to(device) if packed else None
    context = make_context(spec, torch.zeros(ROWS, length, 1, device=device), 0, documents)
    expected = results(NO_KERNELS)
    watched = {
        slot: noted(KERNEL_NAMES[slot], kernel) for slot, kernel in kernels._asdict().items()
    }
    try:
        with _quiet_compiler():
            found = results(Kernels(**watched))
    except Exception as error:
        if not called:
            raise
        fault = f"it does not run ({summarise(error)})"
        return KernelCheck(mixer, called[0], fault=fault, cure=_cure(called[0], error))
    if not called:
        return KernelCheck(mixer, PLAIN)
    return judged(mixer, called[0], found, expected, precision)


def judged(
    part: str,
    kernel: str,
    found: dict[str, Tensor],
    expected: dict[str, Tensor],
    precision: Precision,
) -> KernelCheck:
    errors = {name: _relative_error(found[name], expected[name]) for name in expected}
    worst = max(errors, key=errors.__getitem__)
    if errors[worst] <= TOLERANCE[precision]:
        return KernelCheck(part, kernel, errors[worst])
    fault = f"{worst} is off by {errors[worst]:.1%}, where {TOLERANCE[precision]:.1%} is allowed"
    return KernelCheck(part, kernel, errors[worst], fault, _cure(kernel, None))


def _trial(spec: ModelSpec, name: str, length: int, device: torch.device) -> Trial:
    is_built_in = not spec.plugin("mixer", name)
    if name == "mamba2" and is_built_in:
        return _scan_trial(spec, length, device)
    if name == "gated_delta" and is_built_in:
        return _delta_rule_trial(spec, length, device)
    # With weights of this size, the scores are of order 1 and every key matters.
    spec = replace(spec, init_std=spec.d_model**-0.5)
    # Late layers of `differential` subtract nearly equal maps, which magnifies rounding.
    index = 0 if is_built_in else [layer.mixer for layer in spec.layers].index(name)
    with global_seed(0):
        mixer = build(MIXERS, name, spec, index, "mixer")
    initialise(mixer, seed=0)
    randomise_zeros(mixer)
    mixer.to(device).eval()
    x = _drawn((ROWS, length, spec.d_model), device)
    matrices = {key: p for key, p in mixer.named_parameters() if p.ndim == 2 and p.requires_grad}
    return Trial(lambda context: mixer(x, context, None, None)[0], {"the input": x, **matrices})


def _scan_trial(spec: ModelSpec, length: int, device: torch.device) -> Trial:
    """Mamba-2's scan alone, since in the whole mixer the skip connection would drown it out."""
    heads = spec.mamba2.expand * spec.heads
    q, k = (_drawn((ROWS, length, 1, 1, spec.mamba2.state), device, seed) for seed in (2, 3))
    v = _drawn((ROWS, length, 1, heads, spec.head_dim), device)
    decay = _drawn_log_decay(v.shape[:-1], device)
    inputs = {"q": q, "k": k, "v": v, "the decay": decay}
    return Trial(lambda context: scan(q, k, v, decay, context, None), inputs)


def _delta_rule_trial(spec: ModelSpec, length: int, device: torch.device) -> Trial:
    """The rule alone, since the decay and beta are a small part of the whole mixer's gradients."""
    shape = (ROWS, length, spec.kv_heads, spec.head_dim)
    # After SiLU the keys overlap, as the mixer's do. Otherwise there would be little to correct.
    q, k = (F.normalize(F.silu(_drawn(shape, device, seed)), dim=-1) for seed in (2, 3))
    v = _drawn((ROWS, length, spec.heads, spec.head_dim), device)
    decay, beta = _drawn_log_decay(v.shape[:-1], device), _drawn(v.shape[:-1], device, 5).sigmoid()
    inputs = {"q": q, "k": k, "v": v, "the decay": decay, "beta": beta}
    return Trial(lambda context: delta_rule(q, k, v, decay, beta, context, None), inputs)


def _drawn_log_decay(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """The heads, which are the last dimension, go from a long memory to a short one."""
    rates = torch.logspace(-3, 0, shape[-1], device=device)
    return (-rates * _drawn(shape, device, 4).abs()).detach().requires_grad_()


def _drawn(shape: tuple[int, ...], device: torch.device, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(device).requires_grad_()


def _documents(length: int) -> Tensor:
    """The second row is one document. The first has some of a token, and some at a tile's edge."""
    starts = torch.tensor([1, 2, 5, 64, 127, 256, length // 2 + 3])
    first_row = (torch.arange(length)[:, None] >= starts).sum(1)
    return torch.stack((first_row, torch.zeros_like(first_row)))


def _relative_error(found: Tensor, expected: Tensor) -> float:
    """The error of the whole tensor, or of its worst token if that stands out. NaN gives inf."""
    gaps, tiny = found - expected, torch.finfo(expected.dtype).tiny
    error = gaps.norm() / (expected.norm() + tiny)
    if expected.ndim > 2:
        sizes = expected.flatten(2).norm(dim=-1)
        by_token = gaps.flatten(2).norm(dim=-1) / (sizes + sizes.mean() + tiny)
        error = torch.maximum(error, by_token.max() / TOKEN_FACTOR)
    return error.nan_to_num(nan=torch.inf, posinf=torch.inf).item()


def _cure(kernel: str, error: Exception | None) -> str:
    if kernel == "fla" and isinstance(error, ImportError) and not find_spec("fla"):
        return INSTALL_FLA
    libraries = "torch, Triton and fla-core" if kernel == "fla" else "torch and Triton"
    if error:
        return f"Triton needs gcc and Python's headers. If both are there, upgrade {libraries}."
    return f"Try other versions of {libraries}, and report `satlab doctor format=json`."


@contextmanager
def _quiet_compiler() -> Iterator[None]:
    """Inductor logs pages about a kernel that fails, which would bury the one line that matters."""
    logger = logging.getLogger("torch._inductor")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
