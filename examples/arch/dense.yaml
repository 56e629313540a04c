defaults: [vanilla, _self_]
name: dense
stream: dense
plugins:
  dense:
    target: dense.py:Dense
