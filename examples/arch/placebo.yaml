defaults: [vanilla, _self_]
name: placebo
ffn: placebo
plugins:
  placebo:
    target: placebo.py:Placebo
    draw: 1
