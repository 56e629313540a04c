defaults: [custom, _self_]
target: lion.py:Lion
lr: 3.0e-4
weight_decay: 1.0
betas: [0.9, 0.99]
