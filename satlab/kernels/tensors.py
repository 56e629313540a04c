"""Bring tensors into the form that Triton's kernels take."""

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_HEAD_SIZE = 16  # Triton multiplies no narrower matrices


def as_operand(z: Tensor) -> Tensor:
    """The tensor in the type of autocast's products, with narrow heads widened by zeros."""
    if torch.is_autocast_enabled(z.device.type):
        z = z.to(torch.get_autocast_dtype(z.device.type))
    return F.pad(z, (0, MIN_HEAD_SIZE - z.shape[-1])) if z.shape[-1] < MIN_HEAD_SIZE else z
