"""An estimate of the tensors that one device holds in training, and the micro-batch that fits."""

import math
from dataclasses import dataclass

from satlab.spec.built_in import FEED_FORWARDS, RESIDUALS, STREAMS, nearest_built_in
from satlab.spec.execution import EAGER_ON_CPU, Execution
from satlab.spec.model import LayerSpec, ModelSpec, chunk_size
from satlab.spec.plan import RunPlan
from satlab.spec.whole import measures_of

# Passes longer than this are hardly faster, and only cost memory.
MAX_PASS_TOKENS = 16_384
USABLE_SHARE = 0.7
GB = 1e9
# These shares of what a whole model keeps are guesses: in bf16, and as its blocks' inputs.
BF16_SHARE, INPUT_SHARE = 0.75, 0.1


@dataclass(frozen=True)
class Memory:
    state: int  # weights, gradients and optimiser state
    workspace: int  # weights cast or gathered, DDP's buckets, and the head's gradient
    per_sequence: int  # activations kept for the backward pass
    logits_per_sequence: int = 0
    sequences_in_chunk: float = 0  # the loss forms the logits of only so many at once

    def total(self, micro: int) -> int:
        logits = round(self.logits_per_sequence * min(micro, self.sequences_in_chunk))
        return self.state + self.workspace + micro * self.per_sequence + logits


def estimate_memory(
    plan: RunPlan,
    bf16: bool,
    shards: int = 1,
    recompute: bool = False,
    execution: Execution = EAGER_ON_CPU,
    ranks: int = 1,
) -> Memory:
    counts, model, config = plan.counts, plan.model, plan.config
    trained = counts.params + counts.objective.params
    # A custom optimiser's state is not known, and is taken to be as large as Adam's.
    moments = 2 * trained - (counts.body.matrices if config.optim.name == "muon" else 0)
    if model.whole:
        layers, per_token = _whole_model_bytes(plan, bf16, recompute)
    else:
        layers, per_token = _transformer_bytes(plan, bf16, recompute, execution)

    block = counts.params_non_embedding // len(model.layers or layers)
    cast = counts.embedding + block if recompute else trained
    gathered = (counts.embedding + 2 * block) * (shards > 1)  # one block is fetched ahead
    # DDP's buckets hold a second copy of the gradients while a step's passes add up.
    buckets = 4 * trained if ranks > 1 and shards == 1 else 0
    logits = model.vocab_size * _logit_bytes(bf16, execution)
    if model.logit_cap:  # the cap's slope at each logit
        logits += model.vocab_size * (2 if bf16 else 4)
    if recompute:  # the logits are gone before a block is run again
        logits = max(0, logits - max(layers))
    chunk_tokens = chunk_size(execution.on_gpu, model.d_model)
    if model.whole and not measures_of(model).has_head:  # All logits exist, with their gradient.
        logits, chunk_tokens = 16 * model.vocab_size, config.batch.tokens
    return Memory(
        state=4 * (2 * trained + moments) // shards,
        workspace=2 * cast * bf16 + 8 * counts.embedding + 8 * gathered + buckets,
        per_sequence=(per_token + 12 * model.d_model) * config.seq_len,
        logits_per_sequence=config.seq_len * logits,
        sequences_in_chunk=chunk_tokens / config.seq_len,
    )


def _transformer_bytes(
    plan: RunPlan, bf16: bool, recompute: bool, execution: Execution
) -> tuple[list[int], int]:
    """What each layer keeps of a token for the backward pass, and what the model does."""
    counts, model = plan.counts, plan.model
    layers = [_layer_bytes(plan, layer, bf16, execution) for layer in model.unrolled.layers]
    # With recomputation, each block's input is kept, and all else for one block at a time.
    per_token = max(layers) + 4 * model.d_model * len(layers) if recompute else sum(layers)
    declared = counts.body.memory // (len(layers) if recompute else 1)
    per_token += (
        declared + counts.objective.memory + _stream_bytes(model, recompute, execution.compiled)
    )
    if counts.objective.matrices:  # its activations are taken to be those of one more layer
        per_token += layers[0]
    return layers, per_token


def _whole_model_bytes(plan: RunPlan, bf16: bool, recompute: bool) -> tuple[list[int], int]:
    """The same, from a pass in float32 without compiling. Its blocks are taken to be alike."""
    kept = round(plan.counts.body.memory * (BF16_SHARE if bf16 else 1))
    blocks = len(measures_of(plan.model).blocks) or 1
    layers = [kept // blocks] * blocks
    return layers, min(kept, layers[0] + round(kept * INPUT_SHARE)) if recompute else kept


def _stream_bytes(model: ModelSpec, recompute: bool, compiled: bool) -> int:
    """The bytes that a built-in stream keeps of each token, beyond the plain stream's."""
    if model.plugin("stream", model.stream):
        return 0
    return STREAMS[model.stream].kept_bytes(model.unrolled, recompute, compiled) * model.d_model


def _residual_keeps_branch(model: ModelSpec) -> bool:
    return model.residual in RESIDUALS and RESIDUALS[model.residual].keeps_branch


def _logit_bytes(bf16: bool, execution: Execution) -> int:
    """Count one logit's bytes. An unfused softmax adds its input and output in float32."""
    if execution.on_gpu and not execution.compiled:
        return 10 if bf16 else 8
    if execution.on_gpu:
        return 2 if bf16 else 4
    return 6 if bf16 else 4


def _layer_bytes(plan: RunPlan, layer: LayerSpec, bf16: bool, execution: Execution) -> int:
    """What a layer keeps of each token for the backward pass."""
    model, size = plan.model, 2 if bf16 else 4
    common = _compiled_bytes if execution.compiled else _eager_bytes
    # A wrapper is taken to keep its input in float32, and a plug-in to be like SwiGLU.
    total = common(model, layer, size) + 4 * model.d_model * len(model.wrappers)
    ffn = FEED_FORWARDS["swiglu" if model.plugin("ffn", layer.ffn) else layer.ffn]
    hidden = ffn.kept_hidden[execution.compiled]
    total += size * hidden * layer.d_ff
    if model.has_experts:  # Each of a token's experts keeps its input, output and hidden layer.
        further = model.moe.top_k + model.moe.shared - 1
        total += size * (further * hidden * layer.d_ff + 2 * model.moe.top_k * model.d_model)
    mixer = nearest_built_in(model, layer.mixer)
    if layer.mixer in execution.fast_mixers:
        return total + model.d_model * mixer.fast_bytes[execution.compiled] * size // 2
    if plan.config.mask_documents and mixer.has_dense_mask:
        total += size * plan.config.seq_len
    return total + model.d_model * mixer.plain_bytes[bf16]


def _eager_bytes(model: ModelSpec, layer: LayerSpec, size: int) -> int:
    """Count an eager layer's bytes. A norm keeps its input in float32, and RMSNorm a copy too."""
    width, kv_width = model.d_model, model.kv_heads * model.head_dim
    norm = 4 if model.norm == "layer" else 8
    sublayer = norm * width * (1 + model.sandwich_norm) + 4 * width
    sublayer += size * width * _residual_keeps_branch(model)
    total = sublayer + size * 2 * (width + kv_width) + 2 * width * (size == 2)
    total += 8 * (width + kv_width) * model.qk_norm
    if layer.ffn != "none":
        total += sublayer
    return total


def _compiled_bytes(model: ModelSpec, layer: LayerSpec, size: int) -> int:
    """Count a compiled layer's bytes. It keeps only its input and the operands of products."""
    width, kv_width = model.d_model, model.kv_heads * model.head_dim
    branch = size * width * (model.sandwich_norm or _residual_keeps_branch(model))
    total = 4 * width + size * (3 * width + 2 * kv_width) + branch
    total += size * (width + kv_width) * model.qk_norm
    if layer.ffn != "none":
        total += size * 2 * width
    return total


def fit_micro_batch(plan: RunPlan, memory: Memory, device_bytes: float, ranks: int = 1) -> int:
    """Return `batch.micro`, or else the largest even share of a rank's rows that fits, or 1."""
    config = plan.config
    rows = math.ceil(config.batch_sequences / ranks)
    if plan.model.whole and measures_of(plan.model).takes_single_rows:
        return 1
    if config.batch.micro:
        return min(config.batch.micro, rows)
    fitting = [
        micro
        for micro in range(2, min(rows, MAX_PASS_TOKENS // config.seq_len) + 1)
        if memory.total(micro) <= USABLE_SHARE * device_bytes
    ]
    if config.batch_sequences % ranks:  # some passes are padded in any case
        return math.ceil(rows / math.ceil(rows / max(fitting, default=1)))
    return max((micro for micro in fitting if rows % micro == 0), default=1)
