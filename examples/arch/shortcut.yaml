defaults: [vanilla, _self_]
name: shortcut
stream: shortcut
plugins:
  shortcut:
    target: shortcut.py:Shortcut
