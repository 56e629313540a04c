# CompleteP (arXiv 2505.01618): rates that are tuned at `base` hold at any width and depth.
name: completep
base: null # a size's name, or {d_model: N, layers: N}; by default the run's own size
decay: fixed # rate x weight decay; or falling, as 1 / width
