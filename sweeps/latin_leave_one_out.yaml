# Each of the four mixers left out, at the same depth.
# About 700M parameters, 1,500 steps and 8 seeds follow the paper. The rest is satlab's choice.
common: [arch=latin, size=760m, size.layers=16, size.d_ff=6784, data=fineweb_edu, budget.steps=1500]
arms:
  latin: []
  without_full: [arch.without=full]
  without_sliding: [arch.without=sliding]
  without_differential: [arch.without=differential]
  without_mamba2: [arch.without=mamba2]
grid: {seed: [0, 1, 2, 3, 4, 5, 6, 7]}
tune: true
baseline: latin
margin: 0.01
claim: Which mixers are present matters (arXiv 2609.20269).
claims:
  without_full: Within noise.
  without_sliding: Within noise.
  without_differential: Within noise.
  without_mamba2: +2.14%.
