defaults: [vanilla, _self_]
name: conv
mixers: [short_conv, full]
plugins:
  short_conv:
    target: short_conv.py:ShortConv
    taps: 4
