# A forecast put to the test on two CPU cores, at 5 tokens per parameter. Give the data on the
# command line. Store the forecast for the last rung first, and only then remove its comment sign.
common: [size=tiny, size.layers=2, optim=muon, schedule=wsd, val_every=10000, trainer.compile=true,
  param=mup, "param.base={d_model:32,layers:2,d_ff:86}"]
rungs:
  w32: [size.d_model=32, size.heads=2, size.d_ff=86, budget.steps=220]
  w48: [size.d_model=48, size.heads=3, size.d_ff=128, budget.steps=376]
  w64: [size.d_model=64, size.heads=4, size.d_ff=171, budget.steps=561]
  w80: [size.d_model=80, size.heads=5, size.d_ff=213, budget.steps=776]
  w96: [size.d_model=96, size.heads=6, size.d_ff=256, budget.steps=1022]
  # w192: [size.d_model=192, size.heads=12, size.d_ff=512, budget.steps=3122]
arms:
  vanilla: [arch=vanilla]
  san: [arch=san]
grid: {seed: [0, 1, 2]}
tune: {optim.lr: 0.02, optim.adam_lr: 0.008, carry: true}
baseline: vanilla
