# Each of the flagship's seven mixers left out, at the 49 layers of its square.
# About 700M parameters, 1,500 steps and 8 seeds follow the paper's proxy.
common: [arch=aether, size=760m, size.layers=49, size.d_model=896, size.heads=14, size.d_ff=3840, data=fineweb_edu, budget.steps=1500]
arms:
  aether: []
  without_nsa: [arch.without=nsa]
  without_differential: [arch.without=differential]
  without_full: [arch.without=full]
  without_gated: [arch.without=gated]
  without_sliding: [arch.without=sliding]
  without_compress: [arch.without=compress]
  without_hybrid: [arch.without=hybrid]
grid: {seed: [0, 1, 2, 3, 4, 5, 6, 7]}
tune: true
baseline: aether
margin: 0.01
claim: Among four mixers, leaving out one kind of attention is within noise (arXiv 2609.20269).
