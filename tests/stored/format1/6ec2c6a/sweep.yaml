arms:
  vanilla: [arch=vanilla]
  shift: [arch=shift]
tune: {optim.lr: [0.01, 0.1, 1.0], budget_share: 1.0}
seeds: {min: 3, max: 4}
baseline: vanilla
