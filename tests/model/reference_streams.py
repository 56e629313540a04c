"""Each stream from its paper's equations, one token at a time. Shares no code with satlab.model."""

import math

import torch

from tests.model.reference_mixers import NaiveMixer, rms, sigmoid, silu, softmax


class NaiveStreams:
    """Each stream maps the tokens' embeddings to the inputs of the final norm."""

    def __init__(self, weights, config):
        self.weights, self.config, self.arch = weights, config, config.arch
        kinds = ("mixer",) if config.arch.ffn == "none" else ("mixer", "ffn")
        self.blocks = config.size.layers
        self.sublayers = [(block, kind) for block in range(self.blocks) for kind in kinds]

    def logits(self, tokens):
        scale = math.sqrt(self.config.size.d_model) if self.arch.scale_embedding else 1
        embedding = self.weights["embedding"]
        outputs = getattr(self, self.arch.stream)([scale * embedding[token] for token in tokens])
        return torch.stack([embedding @ self.norm(x, "norm") for x in outputs])

    def norm(self, z, name):
        return (self.weights[f"{name}.weight"] + (self.arch.norm == "zero_centred")) * rms(z)

    def branch(self, block, kind, xs, keys=None, values=None):
        """The sublayer's outputs, times its residual gate if it has one."""
        name = f"blocks.{block}.{kind}"
        us = [self.norm(x, f"{name}_norm") for x in xs]
        if kind == "mixer":
            ys = self.attention(name, us, keys or us, values or us)
        else:
            w_gate, w_up, w_down = (
                self.weights[f"{name}.{w}.weight"] for w in ("gate", "up", "down")
            )
            ys = [w_down @ (silu(w_gate @ u) * (w_up @ u)) for u in us]
        gate = self.weights.get(f"{name}_residual.gate.weight")
        return ys if gate is None else [sigmoid(gate) * y for y in ys]

    def attention(self, name, *inputs):
        naive = NaiveMixer(self.weights, self.config, 0, self.norm, None)

        def heads(kind, t, u):
            pieces = naive.linear_map(f"{name}.{kind}", u).split(naive.d_head)
            if kind != "v":
                pieces = [naive.rope(self.norm(z, f"{name}.{kind}_norm"), t) for z in pieces]
            return torch.stack(pieces)

        q, k, v = (
            torch.stack([heads(kind, t, u) for t, u in enumerate(us)])
            for kind, us in zip("qkv", inputs, strict=True)
        )
        outputs = []
        for t, queries in enumerate(q):
            seen = [
                naive.weigh(t, query, k[: t + 1, h // naive.group], v[: t + 1, h // naive.group])
                for h, query in enumerate(queries)
            ]
            outputs.append(naive.linear_map(f"{name}.out", torch.cat(seen)))
        return outputs

    def rest_of_block(self, block, xs, mixed):
        xs = added(xs, mixed)
        return xs if self.arch.ffn == "none" else added(xs, self.branch(block, "ffn", xs))

    def denseformer(self, xs):
        history, options = [xs], self.arch.denseformer
        for i in range(1, self.blocks + 1):
            xs = self.rest_of_block(i - 1, xs, self.branch(i - 1, "mixer", xs))
            history.append(xs)
            if i % options.period == 0:
                kept = [history[j] for j in range(i + 1) if (i - j) % options.dilation == 0]
                a = self.weights[f"stream.weights.{i}"]
                xs = [a @ torch.stack(sources) for sources in zip(*kept, strict=True)]
        return xs

    def parallel(self, xs, n, coefficients):
        streams = [x.expand(n, -1) for x in xs]
        for k, (block, kind) in enumerate(self.sublayers):
            prefix = f"stream.connections.{k}."
            own = {key.removeprefix(prefix): w for key, w in self.weights.items()}
            found = [coefficients(own, h) for h in streams]
            inputs = [a @ h for (a, _, _), h in zip(found, streams, strict=True)]
            streams = [
                torch.stack([sum(m[i, j] * h[i] for i in range(n)) + b[j] * y for j in range(n)])
                for (_, b, m), h, y in zip(
                    found, streams, self.branch(block, kind, inputs), strict=True
                )
            ]
        return [h.sum(0) for h in streams]

    def hyper(self, xs):
        def coefficients(own, h):
            a_and_m, b = own["static"][:, :-1], own["static"][:, -1]
            if self.arch.hyper.dynamic:
                normed, w = torch.stack([rms(row) for row in h]), own["dynamic.weight"]
                a_and_m = a_and_m + own["scales"][0] * torch.tanh(normed @ w[:-1].T)
                b = b + own["scales"][1] * torch.tanh(normed @ w[-1])
            return a_and_m[:, 0], b, a_and_m[:, 1:]

        return self.parallel(xs, self.arch.hyper.streams, coefficients)

    def mhc(self, xs):
        n, e = self.arch.mhc.streams, 1e-6

        def coefficients(own, h):
            p, q, r = (own["dynamic.weight"] @ rms(h.flatten())).split([n, n, n * n])
            (c_a, c_b, c_m), s = own["static"].split([n, n, n * n]), own["scales"]
            m = torch.stack([softmax(row) for row in (s[2] * r + c_m).view(n, n)]) + e
            m = m / (m.sum(0) + e)
            for _ in range(19):
                m = m / (m.sum(1)[:, None] + e)
                m = m / (m.sum(0) + e)
            return sigmoid(s[0] * p + c_a) + e, 2 * sigmoid(s[1] * q + c_b), m

        return self.parallel(xs, n, coefficients)

    def muddformer(self, xs):
        has_norms = self.arch.muddformer.extra_norms

        def stored(j, outputs):
            return [self.norm(x, f"stream.output_norms.{j}") if has_norms else x for x in outputs]

        def mixtures(name, x, sources):
            z = self.weights[f"{name}.dynamic.0.weight"] @ rms(x)
            gelu = z * (1 + torch.erf(z / math.sqrt(2))) / 2
            a = (self.weights[f"{name}.dynamic.2.weight"] @ gelu).view(-1, len(sources))
            *others, residual = (a + self.weights[f"{name}.static"]) @ torch.stack(sources)
            if not has_norms:
                return [*others, residual]
            return [x + way for way in (*others, self.weights[f"{name}.gain"] * rms(residual))]

        history, queries, keys, values = [stored(0, xs)], xs, None, None
        for block in range(self.blocks):
            xs = self.rest_of_block(block, xs, self.branch(block, "mixer", queries, keys, values))
            history.append(stored(block + 1, xs))
            by_token = zip(xs, zip(*history, strict=True), strict=True)
            found = [mixtures(f"stream.mixtures.{block}", x, sources) for x, sources in by_token]
            *ways, xs = zip(*found, strict=True)
            if ways:
                queries = ways[0]
                keys = [self.norm(y, f"stream.key_norms.{block}") for y in ways[1]]
                values = [self.norm(y, f"stream.value_norms.{block}") for y in ways[2]]
        return xs

    def attnres(self, xs):
        size, outputs = self.arch.attnres.group, []

        def read(t):
            own = [ys[t] for ys in outputs]
            sources = [xs[t], *(sum(own[at : at + size]) for at in range(0, len(own), size))]
            if not own:
                return xs[t]
            w, gain = (self.weights[f"stream.{key}.{len(own) - 1}"] for key in ("queries", "gains"))
            return softmax(torch.stack([w @ (gain * rms(v)) for v in sources])) @ torch.stack(
                sources
            )

        for block, kind in self.sublayers:
            outputs.append(self.branch(block, kind, [read(t) for t in range(len(xs))]))
        return [read(t) for t in range(len(xs))]


def added(xs, ys):
    return [x + y for x, y in zip(xs, ys, strict=True)]
