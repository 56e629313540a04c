# Each size sets the paper's shape and budget. A trained BPE of 32,000 stands in for Llama 2's.
# Unlike the paper, it tunes the rates, decays only matrices, and gives all arms one shape.
common: [data=fineweb_edu, data.max_tokens=32e9, optim=adamw, schedule=cosine]
arms:
  vanilla: [arch=vanilla]
  resformer: [arch=resformer]
  satformer: [arch=satformer]
grid: {size: [130m, 340m, 760m, 1.3b], seed: [0, 1, 2]}
tune: true
baseline: vanilla
pairs: [[satformer, resformer]]
margin: 0.005
claim: SATFormer has a lower loss than vanilla and ResFormer at every size (arXiv 2605.03953).
claims:
  satformer: A lower loss.
