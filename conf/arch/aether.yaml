# The seven mixers of that paper's flagship. The square is complete at 49 layers.
# The flagship itself has experts, which arch.ffn=moe adds.
defaults: [latin, _self_]
name: aether
mixers: [nsa, differential, full, gated, sliding, compress, hybrid]
