# Four architectures at matched parameters, small enough for two cores.
common:
  - size=tiny
  - size.d_model=64
  - size.heads=2
  - size.d_ff=192
  - seq_len=64
  - batch.tokens=1024
  - budget.steps=60
  - data=stdlib
  - data.val_tokens=16384
  - match=params
  - optim=muon
  - val_every=60
arms:
  vanilla: [arch=vanilla]
  satformer: [arch=satformer]
  san: [arch=san]
  latin: [arch=latin]
tune: {optim.lr: 0.02, optim.adam_lr: 0.04} # where the search starts
seeds: {min: 3, max: 12}
baseline: vanilla
margin: 0.15
