defaults: [custom, _self_]
target: linear_decay.py:linear_decay
warmup: 0.05
