# Is the square's gain variety's, or Mamba-2's alone? The paper has neither control.
# About 700M parameters, 1,500 steps and 8 seeds follow the paper. The rest is satlab's choice.
common: [arch=latin, size=760m, size.layers=16, size.d_ff=6784, data=fineweb_edu, budget.steps=1500]
arms:
  latin: []
  all_mamba2: [arch.mixers=mamba2]
  full_and_mamba2: ["arch.mixers=[full,mamba2]", arch.placement=periodic]
grid: {seed: [0, 1, 2, 3, 4, 5, 6, 7]}
tune: true
baseline: latin
margin: 0.01
claim: The gain comes from the composition of the stack (arXiv 2609.20269).
