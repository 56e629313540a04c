# Four layers of Mamba-2 among twelve of full attention.
# About 700M parameters, 1,500 steps and 8 seeds follow the paper. The rest is satlab's choice.
common: [arch=latin, size=760m, size.layers=16, size.d_ff=6784, data=fineweb_edu, budget.steps=1500]
arms:
  spread: ["arch.mixers=[full,mamba2,full,full]", arch.placement=periodic]
  early:
    - arch.placement=explicit
    - arch.mixers=[mamba2,mamba2,mamba2,mamba2,full,full,full,full,full,full,full,full,full,full,full,full]
  middle:
    - arch.placement=explicit
    - arch.mixers=[full,full,full,full,full,full,mamba2,mamba2,mamba2,mamba2,full,full,full,full,full,full]
  late:
    - arch.placement=explicit
    - arch.mixers=[full,full,full,full,full,full,full,full,full,full,full,full,mamba2,mamba2,mamba2,mamba2]
grid: {seed: [0, 1, 2, 3, 4, 5, 6, 7]}
tune: true
baseline: spread
margin: 0.01
claim: A mixer does better spread through the depth than in one block (arXiv 2609.20269).
