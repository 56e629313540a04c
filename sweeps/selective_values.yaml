# Do selective values close the attention-only gap, and do they help a Latin stack?
common: [size=130m, size.layers=16, size.d_ff=2048, data=fineweb_edu, data.max_tokens=32e9, optim=muon, schedule=wsd]
arms:
  vanilla: [arch=vanilla]
  satformer: [arch=satformer]
  san: [arch=san]
  san_selective: [arch=san, arch.values=selective]
  latin: [arch=latin]
  latin_selective: [arch=latin, arch.values=selective]
grid: {seed: [0, 1, 2, 3, 4]}
tune: true
baseline: vanilla
pairs: [[san_selective, san], [latin_selective, latin]]
margin: 0.01
claim: No paper has run this.
