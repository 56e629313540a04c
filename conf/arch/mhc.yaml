# Hyper-Connections whose mixing is doubly stochastic (arXiv 2512.24880).
defaults: [vanilla, _self_]
name: mhc
stream: mhc
