# Four ways to reach earlier layers, for two CPU cores. Give the data on the command line.
common: [size=tiny, optim=muon, budget.steps=640, val_every=320]
arms:
  vanilla: [arch=vanilla]
  resformer: [arch=resformer]
  satformer: [arch=satformer]
  denseformer: [arch=denseformer]
  hyper: [arch=hyper]
seeds: {min: 3, max: 12}
baseline: vanilla
pairs: [[satformer, resformer]]
margin: 0.01
claim: Each arm has a lower loss than vanilla, and SATFormer's is lower than ResFormer's.
claims:
  resformer: A lower loss (arXiv 2410.17897).
  satformer: A lower loss (arXiv 2605.03953).
  denseformer: A lower loss (arXiv 2402.02622).
  hyper: A lower loss (arXiv 2409.19606).
