# The same sixteen layers in four orders.
# About 700M parameters, 1,500 steps and 8 seeds follow the paper. The rest is satlab's choice.
common: [arch=latin, size=760m, size.layers=16, size.d_ff=6784, data=fineweb_edu, budget.steps=1500]
arms:
  latin: []
  periodic: [arch.placement=periodic]
  blocks: [arch.placement=blocks]
  shuffled: [arch.placement=shuffled]
grid: {seed: [0, 1, 2, 3, 4, 5, 6, 7]}
tune: true
baseline: latin
margin: 0.01
claim: The order of the mixers hardly matters, if each is spread through the depth (arXiv 2609.20269).
claims:
  periodic: +0.16%, within noise.
  blocks: +0.59%.
