defaults: [vanilla, _self_]
name: small_parts
ffn: squared_relu
values: mean_with_first
residual: layer_scale
plugins:
  squared_relu:
    target: small_parts.py:SquaredReLU
  mean_with_first:
    target: small_parts.py:MeanWithFirst
  layer_scale:
    target: small_parts.py:LayerScale
    start: 0.1
