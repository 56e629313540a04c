# For two CPU cores, with 0.4M tokens a run. Give the data on the command line.
common: [arch=latin, size=tiny, size.d_model=32, size.heads=2, size.layers=16, size.d_ff=128,
  arch.mamba2.state=16, optim=muon, batch.tokens=1024, budget.steps=400, val_every=400,
  trainer.compile=true]
arms:
  latin: []
  periodic: [arch.placement=periodic]
  blocks: [arch.placement=blocks]
  all_full: [arch.mixers=full]
seeds: {min: 3, max: 16}
tune: {optim.adam_lr: 0.016}
baseline: latin
margin: 0.025 # about 0.5% of the loss, which is less than the smallest effect that is claimed
claim: Which mixers are present matters, and their order hardly does (arXiv 2609.20269).
claims:
  periodic: +0.16%, within noise.
  blocks: +0.59%.
  all_full: +1.68%.
