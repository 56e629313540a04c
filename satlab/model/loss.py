"""The output head and cross-entropy together, in chunks, so that the full logits never exist."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from satlab.spec.model import UNSCORED, chunk_size

# A GPU's fast matrix kernels need aligned rows, which a vocabulary of 50,257 does not give.
VOCAB_MULTIPLE = 64
# A target this many nats below the likeliest token still has a probability that float32 holds.
MAX_GAP_FOR_SOFTMAX = 60

Softmax = Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor]]


class LossSums(NamedTuple):
    objective: Tensor  # cross-entropy plus z-loss; gradients flow through this one
    cross_entropy: Tensor  # what gets reported


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    """cap * tanh(logits / cap), as in Gemma 2."""
    return cap * (logits / cap).tanh() if cap else logits


def summed_loss(
    hidden: Tensor,
    head: Tensor | None,
    targets: Tensor,
    z_loss: float = 0.0,
    compiled: bool = False,
    cap: float | None = None,
) -> LossSums:
    """Sums over scored targets of logsumexp(z) - z[target] + z_loss * logsumexp(z)^2.

    Without a head, `hidden` holds the logits.
    """
    if head is None:
        cross_entropy = _cross_entropies(hidden, targets).sum()
        log_z = _exact(hidden).logsumexp(-1) * (targets != UNSCORED) if z_loss else None
        penalty = 0 if log_z is None else z_loss * log_z.square().sum()
        return LossSums(cross_entropy + penalty, cross_entropy.detach())
    softmax = _fused_softmax() if compiled else _softmax_in_steps
    flat = hidden.flatten(0, -2)
    return LossSums(*_HeadAndLoss.apply(flat, head, targets.flatten(), z_loss, softmax, cap))


@torch.no_grad()
def token_losses(
    hidden: Tensor, head: Tensor | None, targets: Tensor, cap: float | None = None
) -> Tensor:
    """Each target's cross-entropy, and 0 where it is not scored."""
    if head is None:
        return _cross_entropies(hidden, targets)
    losses, flat = [], hidden.flatten(0, -2)
    for chunk in _chunks(flat, _for_products(head), len(head), targets.flatten(), cap):
        losses.append(-_log_probs(chunk.logits).gather(1, chunk.targets) * chunk.scored)
    return torch.cat(losses).view_as(targets)


def _cross_entropies(logits: Tensor, targets: Tensor) -> Tensor:
    flat = _exact(logits).flatten(0, -2)
    losses = F.cross_entropy(flat, targets.flatten(), ignore_index=UNSCORED, reduction="none")
    return losses.view_as(targets)


class _Chunk(NamedTuple):
    rows: slice
    hidden: Tensor
    logits: Tensor
    targets: Tensor  # [rows, 1], with 0 in place of UNSCORED
    scored: Tensor  # [rows, 1]


def _for_products(head: Tensor) -> Tensor:
    """The head, padded and in autocast's type. On the meta device FLOPs are counted unpadded."""
    if head.is_meta:
        return head
    dtype, padding = head.dtype, -len(head) % VOCAB_MULTIPLE
    if torch.is_autocast_enabled(head.device.type):
        dtype = torch.get_autocast_dtype(head.device.type)
    if not padding:
        return head.to(dtype)
    padded = head.new_empty(len(head) + padding, head.shape[1], dtype=dtype)
    padded[: len(head)], padded[len(head) :] = head, 0
    return padded


def _chunks(
    hidden: Tensor, head: Tensor, vocab_size: int, targets: Tensor, cap: float | None
) -> Iterator[_Chunk]:
    """The chunks share one buffer, since fresh memory costs a CPU as much as the product."""
    size = min(len(hidden), chunk_size(not hidden.is_cpu, hidden.shape[1]))
    buffer = head.new_empty(size, len(head))
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        states, picks = hidden[rows].to(head.dtype), targets[rows, None]
        logits = torch.mm(states, head.T, out=buffer[: len(states)])
        if cap:
            logits.div_(cap).tanh_().mul_(cap)
        logits[:, vocab_size:] = -torch.inf
        yield _Chunk(rows, states, logits, picks.clamp(min=0), picks != UNSCORED)


def _exact(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _log_probs(logits: Tensor) -> Tensor:
    """Take the log-softmax of the logits. On a CPU, this may overwrite them."""
    exact = _exact(logits)
    return torch.log_softmax(exact, 1, out=exact) if exact.is_cpu else exact.log_softmax(1)


def _softmax_in_steps(logits: Tensor, targets: Tensor, z_loss: float) -> tuple[Tensor, Tensor]:
    """Returns each row's cross-entropy and logsumexp, and overwrites the logits with the gradient,
    (1 + 2 * z_loss * logsumexp(z)) * softmax(z) - onehot(target)."""
    picked = logits.gather(1, targets)
    if logits.is_cpu and (logits.amax(1, keepdim=True) - picked).max() < MAX_GAP_FOR_SOFTMAX:
        exact = _exact(logits)
        grad = torch.softmax(exact, 1, out=exact)  # half the exponentials of the way below
        cross_entropy = -grad.gather(1, targets).log()
    else:
        log_probs = _log_probs(logits)
        cross_entropy = -log_probs.gather(1, targets)
        grad = log_probs.exp_()
    log_z = picked + cross_entropy
    if z_loss:
        grad.mul_(1 + 2 * z_loss * log_z)
    grad.scatter_add_(1, targets, torch.full_like(log_z, -1))
    if grad is not logits:
        logits.copy_(grad)
    return cross_entropy, log_z


def _softmax_at_once(logits: Tensor, targets: Tensor, z_loss: float) -> tuple[Tensor, Tensor]:
    """Do the work of `_softmax_in_steps`, in a form that compiles to one kernel."""
    z = _exact(logits)
    is_target = torch.arange(z.shape[1], device=z.device) == targets
    log_z = z.logsumexp(1, keepdim=True)
    cross_entropy = log_z - torch.where(is_target, z, 0).sum(1, keepdim=True)
    logits.copy_((z - log_z).exp() * (1 + 2 * z_loss * log_z) - is_target.to(z.dtype))
    return cross_entropy, log_z


@cache
def _fused_softmax() -> Softmax:
    return torch.compile(_softmax_at_once, dynamic=False)


class _HeadAndLoss(torch.autograd.Function):
    """Forms the gradients while each chunk's logits are at hand, and keeps only those."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        z_loss: float,
        softmax: Softmax,
        cap: float | None,
    ) -> tuple[Tensor, Tensor]:
        hidden_grad, head_grad = torch.empty_like(hidden), None
        vocab_size, ctx.dtype, head = len(head), head.dtype, _for_products(head)
        losses, penalties = [], []
        for chunk in _chunks(hidden, head, vocab_size, targets, cap):
            # The cap's slope is 1 - tanh^2. It is formed now, as the softmax overwrites the logits.
            real = chunk.logits[:, :vocab_size]
            slope = (real / cap).square_().neg_().add_(1) if cap else None
            cross_entropy, log_z = softmax(chunk.logits, chunk.targets, z_loss)
            if slope is not None:
                real.mul_(slope)
            losses.append((cross_entropy * chunk.scored).sum())
            penalties.append((log_z.square() * chunk.scored).sum())
            # Rows that are not scored are zeroed in the narrow factors, and not in the wide one.
            grad, states = chunk.logits, chunk.hidden * chunk.scored
            hidden_grad[chunk.rows] = (grad @ head) * chunk.scored
            if head_grad is None:
                head_grad = (grad.T @ states)[:vocab_size]
            elif grad.dtype == ctx.dtype and not grad.is_meta:  # FLOP counters miss addmm_
                head_grad.addmm_(grad.T[:vocab_size], states)
            else:
                head_grad = head_grad.to(ctx.dtype).add_((grad.T @ states)[:vocab_size])
        cross_entropy = torch.stack(losses).sum()
        ctx.save_for_backward(hidden_grad, head_grad)
        ctx.mark_non_differentiable(cross_entropy)
        return cross_entropy + z_loss * torch.stack(penalties).sum(), cross_entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None, None, None, None]:
        hidden_grad, head_grad = ctx.saved_tensors
        # In place, to spare a matrix. torch refuses a second backward pass over the changed values.
        if head_grad.dtype == ctx.dtype:
            head_grad.mul_(grads[0])
        else:  # a single chunk's product is still in bf16, and this widens and scales it at once
            head_grad = head_grad * grads[0].to(ctx.dtype).view(1, 1)
        return hidden_grad.mul_(grads[0]), head_grad, None, None, None, None
