# Queries, keys, values and the residual each mix earlier outputs, by token (arXiv 2502.12170).
defaults: [vanilla, _self_]
name: muddformer
stream: muddformer
