import math
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from satlab.model import Transformer
from satlab.model.init import initialise
from tests.helpers import SHAPE, VARIANTS, plan_of, random_tokens


def weights_of(*overrides, seed=0):
    return Transformer(plan_of(*overrides).model, seed).state_dict()


def test_arms_share_the_weights_of_their_shared_structure():
    vanilla, satformer = weights_of("arch=vanilla"), weights_of("arch=satformer")
    assert_close({name: satformer[name] for name in vanilla}, dict(vanilla), rtol=0, atol=0)
    assert torch.equal(
        weights_of("arch=san")["blocks.3.mixer.q.weight"], vanilla["blocks.3.mixer.q.weight"]
    )


def test_values_depend_on_seed_and_name_and_not_on_the_global_generator():
    first = weights_of()
    torch.manual_seed(123)
    assert_close(weights_of(), first, rtol=0, atol=0)
    assert not torch.equal(weights_of(seed=1)["embedding"], first["embedding"])
    assert not torch.equal(first["blocks.0.mixer.q.weight"], first["blocks.0.mixer.k.weight"])


def test_san_starts_as_its_paper_says():
    weights = weights_of("arch=san_ffn", "match=depth")
    for name, weight in weights.items():
        if weight.ndim == 2:
            writes = name.endswith(("out.weight", "down.weight"))
            assert weight.std() == pytest.approx(0.02 / math.sqrt(8 if writes else 1), rel=0.03)
        else:
            assert not weight.any(), name


def test_resformer_and_satformer_start_as_their_paper_says():
    static, selective = weights_of("arch=resformer"), weights_of("arch=satformer")
    assert static["first_value_shares.logits"].tolist() == [0, 0, 0]
    assert static["first_value_shares.scale"].tolist() == [4]
    assert static["blocks.1.mixer.values.gate.weight"].tolist() == [0.5]
    assert static["blocks.1.mixer.out.weight"].std() == pytest.approx(0.02, rel=0.03)
    assert static["norm.weight"].eq(1).all()
    assert selective["blocks.1.mixer.values.gate.proj.weight"].std() == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize("option", ["shared=true", "hidden=8", "bias=true"])
def test_a_fresh_relu_gate_gets_a_gradient(option):
    model = Transformer(plan_of(*SHAPE, "arch=satformer", f"arch.gate.{option}").model)
    model(random_tokens(2, 8)).square().sum().backward()
    assert all(p.grad.any() for p in model.blocks[1].mixer.values.parameters())


@pytest.mark.parametrize("variant", VARIANTS)
def test_init_from_the_meta_device_fills_everything(variant):
    spec = plan_of(*SHAPE, variant).model
    with torch.device("meta"):
        model = Transformer(spec)
    model.to_empty(device="cpu")
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.fill_(math.nan)
    initialise(model, seed=3)
    assert all(t.ndim and t.isfinite().all() for t in (*model.parameters(), *model.buffers()))
    assert_close(model.state_dict(), Transformer(spec, seed=3).state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_the_model_imports_nothing_but_torch():
    others = "{'pydantic', 'hydra', 'lightning', 'yaml', 'tiktoken'}"
    code = f"import sys, satlab.model; sys.exit(bool({others} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
