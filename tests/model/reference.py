"""The papers' equations, one token and one head at a time. Shares no code with satlab.model."""

import math

import torch

from tests.model.reference_mixers import NaiveMixer, rms, sigmoid, silu, softmax


def experts(weights, name, moe, u):
    def swiglu(w_gate, w_up, w_down):
        return w_down @ (silu(w_gate @ u) * (w_up @ u))

    z = weights[f"{name}.router.weight"] @ u
    scores = softmax(z) if moe.router == "softmax" else sigmoid(z)
    shifted = (scores + weights.get(f"{name}.bias", 0)).tolist()
    chosen = sorted(range(moe.experts), key=shifted.__getitem__)[-moe.top_k :]
    total = sum(scores[e] for e in chosen) if moe.normalise else 1
    kinds = ("gate", "up", "down")
    y = sum(
        moe.scale * scores[e] / total * swiglu(*(weights[f"{name}.{w}"][e] for w in kinds))
        for e in chosen
    )
    return y + swiglu(*(weights[f"{name}.shared.{w}.weight"] for w in kinds)) if moe.shared else y


def reference_logits(weights, config, tokens, stack=None, work=None):
    """`tokens` is one sequence. `work` collects each mixer's multiply-adds for each token."""
    arch, size = config.arch, config.size

    def norm(z, name):
        return (weights[f"{name}.weight"] + (arch.norm == "zero_centred")) * rms(z)

    def gate(u, name):
        if arch.gate.shared:
            z = weights[f"{name}.weight"]
        else:
            if arch.gate.hidden:
                u = silu(weights[f"{name}.hidden.weight"] @ u)
            z = weights[f"{name}.proj.weight"] @ u
            z = z + weights[f"{name}.proj.bias"] if arch.gate.bias else z
        return {
            "relu": z * (z > 0),
            "sigmoid": sigmoid(z),
            "tanh": 2 * sigmoid(2 * z) - 1,
            "identity": z,
            "softmax": size.kv_heads * softmax(z),
            "softmax_sigmoid": size.kv_heads * softmax(z) * sigmoid(z),
        }[arch.gate.activation]

    def access(name, t, u, v):
        """The values to mix, and what to add to each key-value group's outputs."""
        n = int(name.split(".")[1])
        own_values.setdefault((n, t), v)
        if n and arch.values == "pool":
            gates = [f"{name}.values.pool.{j}.gate" for j in range(1, min(n, arch.pool.layers))]
            gated = sum(
                gate(u, gate_name)[:, None] * own_values[j, t]
                for j, gate_name in enumerate([f"{name}.values.gate", *gates])
            )
            return (v + gated, 0 * v) if arch.gate.enters == "values" else (v, gated)
        if n == 0:
            first_values.setdefault(t, v)
        elif arch.values == "static":
            shares = softmax(weights["first_value_shares.logits"])
            a = weights["first_value_shares.scale"][0] * shares[n - 1]
            return a * first_values[t] + weights[f"{name}.values.gate.weight"][0] * v, 0 * v
        elif arch.values == "selective" and n >= size.layers - (
            arch.gate.last_layers or size.layers
        ):
            gated = gate(u, f"{name}.values.gate")[:, None] * first_values[t]
            return (v + gated, 0 * v) if arch.gate.enters == "values" else (v, gated)
        return v, 0 * v

    def join(x, branch, name):
        if arch.sandwich_norm:
            branch = norm(branch, f"{name}_post_norm")
        if arch.residual in ("plain", "none"):
            return x + branch if arch.residual == "plain" else branch
        scalar = weights[f"{name}_residual.gate.weight"][0]
        return x + (sigmoid(scalar) if arch.residual == "gated" else scalar) * branch

    scale = math.sqrt(size.d_model) if arch.scale_embedding else 1
    xs = [scale * weights["embedding"][token] for token in tokens]
    first_values, own_values = {}, {}
    for n, mixer in enumerate(stack or ["full"] * size.layers):
        block, naive = f"blocks.{n}", NaiveMixer(weights, config, n, norm, access)
        mixed = getattr(naive, mixer)(
            f"{block}.mixer", [norm(x, f"{block}.mixer_norm") for x in xs]
        )
        if work is not None:
            work.append(naive.work)
        for t, x in enumerate(xs):
            x = join(x, mixed[t], f"{block}.mixer")
            if arch.ffn == "swiglu":
                u = norm(x, f"{block}.ffn_norm")
                w_gate, w_up, w_down = (
                    weights[f"{block}.ffn.{w}.weight"] for w in ("gate", "up", "down")
                )
                x = join(x, w_down @ (silu(w_gate @ u) * (w_up @ u)), f"{block}.ffn")
            elif arch.ffn == "moe":
                u = norm(x, f"{block}.ffn_norm")
                x = join(x, experts(weights, f"{block}.ffn", arch.moe, u), f"{block}.ffn")
            xs[t] = x
    head = weights["embedding" if arch.tied_head else "own_head"]
    return torch.stack([head @ norm(x, "norm") for x in xs])
