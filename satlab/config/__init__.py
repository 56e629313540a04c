"""From overrides to a typed config. This is the only package that knows Hydra."""
