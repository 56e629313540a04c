# For two CPU cores, with 0.4M tokens a run. Give the data on the command line.
common: [size=tiny, size.d_model=64, size.heads=2, size.d_ff=192, seq_len=64, batch.tokens=1024,
  optim=muon, budget.steps=400, val_every=400]
arms:
  vanilla: [arch=vanilla]
  resformer: [arch=resformer]
  satformer: [arch=satformer]
seeds: {min: 3, max: 12}
tune: {optim.adam_lr: 0.016}
baseline: vanilla
pairs: [[satformer, resformer]]
margin: 0.02
claim: SATFormer has a lower loss than vanilla and ResFormer, from 130m to 1.3b (arXiv 2605.03953).
claims:
  satformer: A lower loss.
