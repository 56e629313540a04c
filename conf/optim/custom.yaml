# Your own optimiser; docs/extending.md. Any further key is a keyword argument of its class.
name: custom
target: null # file.py:Class or package.module:Class
lr: ${size.preset.adamw_lr}
weight_decay: 0.0 # on matrices only, in the optimiser's own meaning
clip: 1.0
