defaults: [vanilla, _self_]
name: shift
mixers: [shift, full]
plugins:
  shift:
    target: shift.py:Shift
