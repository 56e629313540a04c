# muP: rates that are tuned at `base` hold at any width.
name: mup
base: null # a size's name, or {d_model: N, layers: N}; by default the run's own size
decay: fixed # rate x weight decay; or falling, as 1 / width
