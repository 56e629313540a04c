# For two CPU cores, with 1.6M tokens a run. Give the data on the command line.
common: [arch=latin, size=tiny, size.d_model=32, size.heads=2, size.layers=16, size.d_ff=128,
  arch.mamba2.state=16, optim=muon, budget.steps=800]
arms:
  latin: []
  periodic: [arch.placement=periodic]
  blocks: [arch.placement=blocks]
  all_full: [arch.mixers=full]
  all_mamba2: [arch.mixers=mamba2]
grid: {seed: [0, 1, 2]}
tune: true
baseline: latin
margin: 0.01
claim: Which mixers are present matters, and their order hardly does (arXiv 2609.20269).
claims:
  periodic: +0.16%, within noise.
  blocks: +0.59%.
  all_full: +1.68%.
