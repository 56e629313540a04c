# The square against each of its mixers alone.
# About 700M parameters, 1,500 steps and 8 seeds follow the paper. The rest is satlab's choice.
common: [arch=latin, size=760m, size.layers=16, size.d_ff=6784, data=fineweb_edu, budget.steps=1500]
arms:
  latin: []
  all_full: [arch.mixers=full]
  all_sliding: [arch.mixers=sliding]
  all_differential: [arch.mixers=differential]
  all_mamba2: [arch.mixers=mamba2]
grid: {seed: [0, 1, 2, 3, 4, 5, 6, 7]}
tune: true
baseline: latin
margin: 0.01
claim: A stack of several mixers beats one of full attention alone (arXiv 2609.20269).
claims:
  all_full: +1.68%.
