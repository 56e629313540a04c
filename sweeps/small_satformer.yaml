# For two CPU cores, with 1.6M tokens a run. Give the data on the command line.
common: [size=tiny, optim=muon, budget.steps=800]
arms:
  vanilla: [arch=vanilla]
  resformer: [arch=resformer]
  satformer: [arch=satformer]
grid: {seed: [0, 1, 2]}
tune: true
baseline: vanilla
pairs: [[satformer, resformer]]
margin: 0.01
claim: SATFormer has a lower loss than vanilla and ResFormer, from 130m to 1.3b (arXiv 2605.03953).
claims:
  satformer: A lower loss.
