"""Count a model's parameters by role, from the model itself."""

from collections import Counter

import torch

from satlab.errors import SatlabError
from satlab.model.mixers.mamba2 import CausalConvolution
from satlab.model.roles import declared_roles, roles_of
from satlab.model.transformer import Transformer
from satlab.spec.model import ModelSpec
from satlab.spec.roles import Role


def census(spec: ModelSpec) -> tuple[Counter[Role], list[str]]:
    """The non-embedding parameters in each role, and the plug-ins' stacks that declare none."""
    try:
        with torch.device("meta"):
            model = Transformer(spec)
    except SatlabError:  # A plug-in with declared counts need not work on the meta device.
        model = Transformer(spec)
    declared, sizes, undeclared = declared_roles(model), Counter[Role](), []
    for name, role in roles_of(model).items():
        parameter = model.get_parameter(name)
        if "." in name:
            sizes[role] += parameter.numel()
        is_taps = isinstance(model.get_submodule(name.rpartition(".")[0]), CausalConvolution)
        if parameter.ndim > 2 and not is_taps and "matrix" not in declared.get(name, {}):
            undeclared.append(name)
    return sizes, undeclared
