# Hyper-Connections: four residual streams, which each sublayer mixes (arXiv 2409.19606).
defaults: [vanilla, _self_]
name: hyper
stream: hyper
