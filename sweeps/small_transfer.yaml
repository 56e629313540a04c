# Does the best rate stay put as the model widens? For two CPU cores. Give the data on the command line.
common: [size=tiny, size.layers=2, budget.steps=300, schedule.warmup=0.1, val_every=10000]
rungs:
  w48: [size.d_model=48, size.heads=2, size.d_ff=144]
  w96: [size.d_model=96, size.heads=4, size.d_ff=288]
  w192: [size.d_model=192, size.heads=8, size.d_ff=576]
arms:
  standard: [param=standard]
  mup: [param=mup, "param.base={d_model:48,layers:2}"]
grid: {optim.lr: [0.002, 0.004, 0.008, 0.016, 0.032], seed: [100, 101]}
baseline: standard
