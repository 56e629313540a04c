# Linear warm-up, a flat stretch, then a decay over the last `decay` of the budget.
name: wsd
warmup: 0.05
decay: 0.15
shape: cosine # or sqrt, for 1 - sqrt(progress)
floor: 0.05
