# The words of configuration.md. docs/generate.py adds each key's type and default.
introduction: |
  <!-- docs/generate.py writes this page. Change the schema or docs/meanings.yaml, and run `make docs`. -->

  # Config keys

  These are all the config keys of `train` and `distill`. `describe`, `prepare` and `audit` take them too.
  An empty default means `null`. For the keys of any other command, run `satlab COMMAND --help`.

  `size=NAME` picks [a size](models.md#sizes), which sets every default that reads "by size". The default is `tiny`.

  `train` also takes a few keys that are not saved in the config:

  | Key | Effect |
  |---|---|
  | `hydra/launcher=NAME` | Run a sweep's jobs through `parallel`, `basic` or `slurm`. [Launchers](#launchers) has their keys |
  | `sweep=NAME` | Train the arms of a [sweep file](studies.md#sweep-files) |
  | `run=DIR` | [Resume](runs.md#stopping-and-resuming) that run, wherever it has moved |
  | `trust_plugins=true` | Let a stored config load [code that you have not named](runs.md#other-peoples-runs) |
sections:
  Training:
    text: '[Training](training.md) explains the budget, the batch and the optimisers.'
    keys:
      budget.tokens: The tokens to train on. Give only one of the five budgets. With none, the size sets it
      budget.steps: The optimiser steps to train for
      budget.flops: The training FLOPs to spend
      budget.seconds: The seconds to train for, or `baseline` for as long as the arm's baseline takes
      budget.bytes: The bytes of text to train on, whatever the tokenizer
      seq_len: The context length
      batch.tokens: The global batch, in tokens
      batch.micro: The micro-batch, in sequences for each device. By default, the largest that fits
      mask_documents: Keep every mixer inside a document. The token after a separator is then not scored
      z_loss: Add this times `logsumexp(logits)^2` to the loss. Reported losses leave it out
      seed: Sets the initial weights and the order of the data
      pretrained: '[A run, or a Llama or Qwen3 checkpoint](huggingface.md), to start from'
      audit: Run the quick [audit](audit.md) before an arm's first run
      facts.count: '[Invented facts to plant](evaluation.md#planted-facts) at each frequency. It must be a multiple of 4'
      facts.frequencies: How many times each fact appears in `facts.per_tokens`
      facts.per_tokens: By default the budget. Give it if arms with different budgets should share their batches
  Optimiser and schedule:
    text: A `custom` choice is a [plug-in](extending.md). Any further key in its section is a keyword argument of it.
    keys:
      optim: '`muon` takes the blocks'' matrices, and leaves the rest to AdamW'
      optim.lr: The peak learning rate. With `optim=muon`, it is Muon's
      optim.adam_lr: With `optim=muon`, the learning rate of all other parameters
      optim.momentum: Muon's momentum
      optim.betas: AdamW's two betas
      optim.weight_decay: It applies to matrices only, the embedding among them
      optim.clip: The largest gradient norm, or `null`
      optim.target: The class of a custom optimiser
      schedule: '`wsd` is a warm-up, a stable stretch and a decay. `schedule=gentle` is `cosine` with a longer warm-up'
      schedule.warmup: The share of the budget that the warm-up takes
      schedule.decay: The share of the budget that `wsd`'s decay takes
      schedule.shape: The shape of that decay. `sqrt` decays as 1 - sqrt(progress)
      schedule.floor: The last step's learning rate, as a share of the peak
      schedule.target: The function of a custom schedule
      objective: The loss to train on
      objective.target: The class of a custom objective
      callbacks.NAME.target: A Lightning callback that logs a metric of yours
  Tasks:
    text: '[Tasks](tasks.md) explains these. A task also brings its own size, context, batch, budget, rate and warm-up.'
    keys:
      task: Train on generated rows, in place of text
      task.vocab_size: The number of different tokens
      task.test_len: Validate and test on rows of this length, and only on the positions beyond `seq_len`
      task.pairs: The pairs of a key and a value in a row of `mqar` or `fuzzy`
      task.word_len: The most tokens in a key or a value of `fuzzy`
      task.tokens: The tokens that `copy` must give back
      task.nodes: The nodes on the cycle of `hops`
      task.hops: The most steps that it asks to follow
      task.target: The function of a custom task
  Size and matching:
    text: '[Models](models.md#sizes) lists the sizes that `size=NAME` chooses. [Scaling](scaling.md) explains `param`.'
    keys:
      size.d_model: The width
      size.layers: The depth
      size.heads: The attention heads
      size.kv_heads: The key-value heads
      size.d_ff: The feed-forward's hidden width
      match: 'What to hold equal to the reference: non-embedding parameters, training FLOPs per token, or the shape'
      match.reference: The architecture to match
      match.vary: The dimensions that matching may change, in order
      match.pin.layers: Fix the arm's depth
      match.pin.d_ff: Fix the arm's feed-forward width
      match.pin.d_model: Fix the arm's width
      match.tolerance: The largest relative mismatch
      match.count: '`active` counts only the parameters that one token uses'
      match.count_embedding: Count the embeddings too
      match.causal_flops: With `false`, FLOPs include [the half of attention that the mask hides](models.md#counts)
      param: The parametrisation. `mup` scales with the width, and `completep` with the depth too
      param.base.d_model: The width at which the learning rates hold. `param.base=SIZE` sets all five keys
      param.base.layers: The depth at which they hold
      param.base.heads: By default, heads keep the run's head size
      param.base.kv_heads: By default, they keep their share of the heads
      param.base.d_ff: By default, it keeps its ratio to the width
      param.decay: Whether learning rate times weight decay stays fixed, or falls as 1 / width
  Architecture:
    text: The defaults are vanilla's. Any key works with any `arch` but a whole model. [Models](models.md) and [Mixers](mixers.md) have the definitions.
    keys:
      arch: A file in `conf/arch/` or in your `--config-dir`
      arch.mixers: The sequence mixers to use
      arch.without: Mixers to take out of that list
      arch.placement: The order of the mixers over the layers
      arch.placement_seed: The seed of `shuffled`
      arch.ffn: '`swiglu`, `geglu`, `gelu`, `relu2`, `moe`, `none` or a plug-in'
      arch.values: 'Access to earlier layers'' values: `none`, `static`, `selective`, `pool` or a plug-in'
      arch.residual: '`plain` is `x + f`, `gated` is `x + sigmoid(a) f`, `rezero` is `x + a f`, and `none` is `f`. `a` starts at 0'
      arch.stream: '`plain`, `denseformer`, `hyper`, `mhc`, `muddformer`, `attnres` or a plug-in'
      arch.before_mixer: A [wrapper](parts.md#a-layer-around-a-sublayer) on each mixer's input
      arch.after_mixer: A wrapper on each mixer's output
      arch.before_ffn: A wrapper on each feed-forward's input
      arch.after_ffn: A wrapper on each feed-forward's output
      arch.loop.times: How often the [looped blocks](models.md#loops) run
      arch.loop.before: The first blocks, which run once before the loop
      arch.loop.after: The last blocks, which run once after the loop
      arch.logit_cap: Replace each logit `z` with `cap tanh(z / cap)`
      arch.tied_head: Use the embedding as the output head
      arch.norm: '`rms` has a gain `g` that starts at 1. `zero_centred` has `1 + g`, from 0. QK-norm follows these two. `layer` is LayerNorm, with a bias'
      arch.norm_place: '`pre` norms each sublayer''s input, and `post` the residual sum after it'
      arch.sandwich_norm: Norm each sublayer's output too, before its gate
      arch.qk_norm: Norm the queries and keys
      arch.positions: '`rope` rotates queries and keys. `learned` adds a row for each position to the embedding'
      arch.rope_base: The base of the rotary position embedding
      arch.rope_share: The share of each head that is rotated
      arch.scale_embedding: Multiply the input embedding by `sqrt(d_model)`
      arch.init_std: The standard deviation of the initial weights
      arch.depth_scaled_init: Divide that of the output projections by `sqrt(2 layers)`
      arch.output_init_scale: Multiply that of the output projections by this
      arch.gate.activation: Of the value gates. `softmax` is over the heads, times their number. `softmax_sigmoid` is that times the sigmoid
      arch.gate.bias: Give the gate a bias
      arch.gate.hidden: The width of a SiLU hidden layer in the gate
      arch.gate.shared: Learn one gate for each head, for all tokens. Its input starts at 0.5 under `relu`, `tanh` and `identity`, and otherwise at 0
      arch.gate.enters: Add the gated values before attention, or to each head's output
      arch.gate.last_layers: Gate only so many of the last layers. The first layer never has a gate
      arch.pool.layers: The first layers whose values `pool` reads
      arch.window: The window of `sliding`, `nsa` and `hybrid`. By default, an eighth of the context
      arch.block: The block length of `compress`, `nsa` and `hybrid`. By default, the context's square root, rounded down to a power of two
      arch.top_blocks: The blocks that `nsa` selects. By default, as many as fill an eighth of the context
      arch.mamba2.state: The size of Mamba-2's state
      arch.mamba2.expand: Its inner width, as a multiple of `d_model`
      arch.mamba2.kernel: The taps of its convolution
      arch.gated_delta.double_beta: Let Gated DeltaNet's beta reach 2, so that a token can flip the sign of its state
      arch.moe.experts: The number of experts
      arch.moe.top_k: The experts that a token uses
      arch.moe.shared: Add one expert that every token uses
      arch.moe.router: '`sigmoid` is DeepSeek-V3''s'
      arch.moe.normalise: Divide the chosen experts' weights by their sum. `top_k=1` needs `false`
      arch.moe.scale: Multiply those weights by this
      arch.moe.balance: '`bias` shifts the choice towards idle experts. `loss` adds each sequence''s balance loss'
      arch.moe.bias_rate: How far that bias moves after each step
      arch.moe.loss_weight: The weight of the balance loss
      arch.moe.z_loss: The weight of the router's z-loss
      arch.denseformer.dilation: Average only every k-th earlier output
      arch.denseformer.period: Average only after every k-th block
      arch.hyper.streams: The residual streams of Hyper-Connections
      arch.hyper.dynamic: Let their weights depend on the token
      arch.mhc.streams: The residual streams of mHC
      arch.muddformer.extra_norms: Add MUDDFormer's optional norms
      arch.muddformer.reallocate: Let `d_ff` grow with depth, from 0.5 to 1.5 times the size's
      arch.attnres.group: Add up this many outputs into one source
      arch.plugins.NAME.target: The class of [your own part](parts.md)
  Whole models:
    text: These go with `arch=custom` and `arch=hf`. Any other key under `arch` is then an option of the model. [Whole models](whole-models.md) explains them.
    keys:
      arch.target: Your module's class, as `file.py:Class` or `package.module:Class`
      arch.vary: The options that matching may change, in order. A mapping gives each a step
      arch.roles.embeddings: Parameters to count and train as embeddings
      arch.roles.matrices: Parameters to train as matrices
      arch.roles.vectors: Parameters that get neither Muon nor weight decay
      arch.roles.blocks: The modules to shard, compile and recompute one by one
      arch.config: For `hf`, a name on the Hub, a folder or a `.json` file
      arch.trust_remote_code: Run the code that comes with that config
  Data:
    text: '[Data](data.md) says which keys each source takes. In a mixture, each source has them under `data.sources.NAME`.'
    keys:
      data: The kind of source
      data.path: A file, folder or glob, or a data set on the Hub
      data.val_path: Files for validation, for any kind of data. By default, satlab holds some documents out
      data.test_path: Files that neither training nor validation sees
      data.subset: A Hub data set's configuration. The default applies only to `fineweb_edu`
      data.split: Its training split
      data.val_split: Its validation split
      data.revision: Its branch, tag or commit
      data.column: The column that holds the text
      data.template: In its place, a text with columns in braces. `\n` and `\t` are a line break and a tab
      data.group_by: Hold out whole groups of this column, such as books
      data.format: The files' format. By default, their extension gives it
      data.encoding: Their text encoding
      data.separator: What divides the documents of a text file, or the fields of a table
      data.quotes: '`false` takes a table''s quotes as text'
      data.dtype: The type of token ids in a file without a header
      data.max_tokens: Stop reading after this many training tokens. For `fineweb_edu`, by default the power of two above the budget
      data.val_tokens: The exact number of validation tokens. It moves the split, so it changes the training data too
      data.sources.NAME.weight: A source's weight in a mixture
      data.workers: The threads that tokenize. By default, all cores. The tokens do not depend on it
      tokenizer: '`bpe` is trained on your data. With `data=tokens`, the default is `gpt2`. satlab sets `run` for a run that `pretrained` names'
      tokenizer.vocab_size: The size of `bpe`'s vocabulary
      tokenizer.path: For `hf`, a Hub model or a folder
      tokenizer.revision: Its branch, tag or commit
      tokenizer.separator: The token between documents. By default, the tokenizer's end of text
      cache_dir: Where prepared data is kept. By default, your cache folder, such as `~/.cache/satlab`
  Hardware:
    text: '[Devices and clusters](clusters.md) explains the strategies.'
    keys:
      trainer: '`auto` takes DDP if a micro-batch fits, and otherwise FSDP'
      trainer.devices: The devices on each node. `auto` takes every visible GPU, or one process on a CPU
      trainer.num_nodes: '`auto` takes what `torchrun` or `srun` started, or 1'
      trainer.precision: '`auto` takes bf16 where the hardware has it. A resumed run keeps its choice'
      trainer.compile: '`auto` compiles where that is likely to [win its time back](clusters.md#compiling)'
      trainer.activation_checkpointing: '`auto` recomputes each block only if no micro-batch fits without that'
      trainer.kernels: '`auto` takes a GPU''s [fast kernels](gpu.md#kernels) once they pass their check'
  Output:
    text: '[Runs](runs.md) describes the run folder, resuming and W&B.'
    keys:
      runs_dir: The folder that holds the studies
      study: The study's name
      arm: The arm's label. By default, the architecture. A sweep adds the overrides that tell its arms apart
      fresh: Move an existing run to the study's `superseded/`, and start again
      extend: A `wsd` run to continue to a larger budget
      log_every: The steps between records. The first step and validated steps are always logged
      val_every: The steps between validations. By default, a run has at most 20, which take about a tenth of its compute. The last step is always validated
      checkpoint.every_minutes: The time between checkpoints. A run also saves when it ends or is interrupted
      checkpoint.every_steps: The steps between checkpoints
      checkpoint.keep: The checkpoints to keep. Under `wsd`, the one at the start of the decay is kept too
      logger: '`metrics.jsonl` is written in either case'
      logger.project: The W&B project
      logger.entity: The W&B team
      logger.mode: '`auto` is online if there is a key, and follows `WANDB_MODE`'
  Seeds until decided:
    text: With `seeds.max`, a sweep [tunes its arms](studies.md#tuning) and [adds seeds until it has a verdict](verdicts.md#run-until-decided). `tune=false` leaves the tuning out, and `tune=true` adds it to any other sweep.
    keys:
      seeds.min: The seeds of the first round
      seeds.max: The most seeds that a comparison gets, up to 100
      seeds.first: The first seed
      seeds.margin: Arms within this many nats are equivalent. Without it, equal arms run until `seeds.max`
      seeds.baseline: The arm to compare with. By default, the sweep file's
      seeds.flops: Stop before a round that would take the runs past this total. Tuning does not count
      seeds.per_round: The seeds to add in each round. By default 1, or as many as this machine's idle devices allow. Set it for Slurm
  Launchers:
    text: The first two keys go with `hydra/launcher=parallel`, and the others with `hydra/launcher=slurm`.
    keys:
      hydra.launcher.jobs_per_device: The jobs that share a GPU and its memory, or a core. By default 1, or several small models on a GPU
      hydra.launcher.max_jobs: The most jobs at once
      hydra.launcher.wait: '`false` returns as soon as the jobs are queued'
      hydra.launcher.partition: As for `sbatch`
      hydra.launcher.account: As for `sbatch`
      hydra.launcher.qos: As for `sbatch`
      hydra.launcher.constraint: As for `sbatch`
      hydra.launcher.timeout_min: The time limit. A job saves and requeues before it, as often as it takes
      hydra.launcher.signal_delay_s: How long before. It must cover a step, a validation, a save and a minute of W&B's upload
      hydra.launcher.pack_min: Short runs share a job, up to about this many minutes of work. 0 gives each run its own
      hydra.launcher.gpus_per_node: By default `trainer.devices`. Give 0 for CPUs, or a type such as `h100:8`
      hydra.launcher.cpus_per_device: By default 4 for a GPU, and otherwise 1
      hydra.launcher.mem_gb: The memory on each node
      hydra.launcher.array_parallelism: The most jobs of an array at once
      hydra.launcher.setup: Shell lines to run first, as in `"hydra.launcher.setup=['module load cuda']"`
      hydra.launcher.additional_parameters: Further options of `sbatch`, as in `+hydra.launcher.additional_parameters.exclusive=true`
  Distillation:
    command: distill
    text: These are the keys of [`satlab distill`](distillation.md). The defaults are those of its generated task. It also takes the keys for output, the schedule and the precision.
    keys:
      pairs: The source of sentence pairs
      pairs.source: The source language's file. For `hf`, its language or column
      pairs.target: The same for the target language
      pairs.val_source: The validation file in the source language
      pairs.val_target: The validation file in the target language
      pairs.test_source: The test file in the source language
      pairs.test_target: The test file in the target language
      pairs.encoding: The files' text encoding
      pairs.path: A Hub data set or a folder
      pairs.subset: Its configuration
      pairs.folder: A folder within it
      pairs.revision: Its branch, tag or commit
      pairs.split: Its training split
      pairs.val_split: Its validation split. `null` holds one out
      pairs.test_split: Its test split. `null` holds one out
      pairs.direction: The languages of IWSLT2017
      pairs.max_length: Longer sentences are left out. The end mark counts as a token
      pairs.min_count: Rarer words are unknown
      teacher.layers: The layers of the encoder, and again of the decoder. With real data, the default is 6
      teacher.d_model: The width. With real data, 128
      teacher.heads: The attention heads. With real data, 8
      teacher.d_ff: The feed-forward's width. With real data, 512
      teacher.dropout: On the embeddings and on each branch's output. With real data, 0.1
      teacher.label_smoothing: Of the teacher's loss
      teacher.epochs: With real data, 20
      teacher.batch_tokens: A batch has sentences of similar length. With real data, 1,500
      teacher.lr: Adam's peak learning rate, which then falls as an inverse square root. With real data, 0.0014
      teacher.warmup: In steps. With real data, 4,000
      teacher.cooldown: The last share of the steps, over which the learning rate also falls to zero. With real data, 0
      teacher.seed: The teacher's seed. `seed` is the students', so its values share one teacher
      run: A run of `satlab train`, to use as the teacher
      trust_plugins: Let that run load [code that you have not named](runs.md#other-peoples-runs)
      student.sites: The attention to replace. It also takes `all`, or `none` for the teacher alone
      student.layers: The layers to replace, from 0. Give a list, or one for each site, as in `{encoder:[0,1],cross:[5]}`
      student.method: What an encoder's student replaces
      student.cross: The student of cross-attention
      student.size: Its hidden width, relative to its input
      student.hidden: Its hidden width itself
      student.context: With `run`, the tokens that a student reads
      student.rates: A learning rate for each site, in place of `optim.lr`
      control: What to use in place of fitted students
      finetune.epochs: Of `control=finetune`
      finetune.lr: Its learning rate
      optim.lr: The learning rate of a fit. With real data, 0.001
      budget.steps: The steps of a fit. With real data, 2,100
      batch.sequences: Its batch. With real data, 2,000
      batch.micro: Its micro-batch. By default, the largest that fits
      beam: The beam's width. The search picks the highest log-probability per token
