# SATFormer against the five baselines of its own release, and against their two successors.
# MUDDFormer has the extra norms and the re-allocation that this release gives it.
common: [data=fineweb_edu, data.max_tokens=32e9, optim=adamw, schedule=cosine]
arms:
  vanilla: [arch=vanilla]
  resformer: [arch=resformer]
  satformer: [arch=satformer]
  denseformer: [arch=denseformer]
  hyper: [arch=hyper]
  muddformer: [arch=muddformer, arch.muddformer.extra_norms=true, arch.muddformer.reallocate=true]
  mhc: [arch=mhc]
  attnres: [arch=attnres]
grid: {size: [130m, 340m, 760m], seed: [0, 1, 2]}
tune: true
baseline: vanilla
pairs:
  - [satformer, resformer]
  - [satformer, denseformer]
  - [satformer, hyper]
  - [satformer, muddformer]
margin: 0.005
claim: Each of these ways to reach earlier layers has a lower loss than vanilla, by its own paper.
claims:
  satformer: A lower loss (arXiv 2605.03953).
  denseformer: A lower loss (arXiv 2402.02622).
  hyper: A lower loss (arXiv 2409.19606).
  muddformer: A lower loss (arXiv 2502.12170).
  mhc: A lower loss (arXiv 2512.24880).
  attnres: A lower loss (arXiv 2603.15031).
