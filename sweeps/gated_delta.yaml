# Gated DeltaNet alone and beside attention, against vanilla at the same parameters.
# The paper trains 1.3B parameters on 100B tokens. The size, the budget and the recipe are satlab's.
common: [size=340m, data=fineweb_edu, data.max_tokens=32e9, optim=adamw, schedule=cosine]
arms:
  vanilla: [arch=vanilla]
  all_mamba2: [arch.mixers=mamba2]
  all_delta: [arch.mixers=gated_delta]
  delta_and_sliding: ["arch.mixers=[gated_delta,sliding]", arch.placement=periodic]
  # Full attention in every fourth layer, as in Qwen3-Next.
  three_delta_one_full:
    ["arch.mixers=[gated_delta,gated_delta,gated_delta,full]", arch.placement=periodic]
grid: {seed: [0, 1, 2]}
tune: true
baseline: vanilla
pairs: [[all_delta, all_mamba2], [delta_and_sliding, all_delta]]
margin: 0.01
claim: Gated DeltaNet beats a Transformer and Mamba-2, and gains more from attention (arXiv 2412.06464).
claims:
  all_mamba2: A WikiText perplexity of 16.56 against 18.53, at 1.3B.
  all_delta: 16.42 against 18.53.
  delta_and_sliding: 16.07 against 18.53.
