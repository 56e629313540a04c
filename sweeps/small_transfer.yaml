# Does the best rate stay put as the model widens? For two CPU cores. Give the data on the command line.
common: [size=tiny, size.layers=2, budget.steps=300, schedule.warmup=0.1, val_every=10000]
rungs:
  w64: [size.d_model=64, size.heads=2, size.d_ff=192]
  w128: [size.d_model=128, size.heads=4, size.d_ff=384]
  w256: [size.d_model=256, size.heads=8, size.d_ff=768]
arms:
  standard: [param=standard]
  mup: [param=mup, "param.base={d_model:64,layers:2}"]
grid: {optim.lr: [0.002, 0.004, 0.008, 0.016, 0.032], seed: [100, 101]}
baseline: standard
