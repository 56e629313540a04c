# The widths, which keep the parameters within 4%, and the budget are satlab's choice.
# To compare depths: satlab compare study=san_depth baseline=qk_norm,rung=20_layers
# The recipe is the paper's, but for the form of Muon.
common:
  - size=24m
  - match.reference=san
  - data=hf
  - data.path=PleIAs/SYNTH
  - data.template={query}\n{synthetic_reasoning}\n{synthetic_answer}
  - data.max_tokens=105e9
  - batch.tokens=1048576
  - optim=muon
  - schedule=wsd
  - mask_documents=true
  - z_loss=1e-4
  - budget.tokens=30e9
  - arch=san
  - match=depth
rungs:
  2_layers: [size.layers=2, size.d_model=1616]
  4_layers: [size.layers=4, size.d_model=1152]
  8_layers: [size.layers=8, size.d_model=816]
  20_layers: [size.layers=20, size.d_model=512]
  32_layers: [size.layers=32, size.d_model=400]
  48_layers: [size.layers=48, size.d_model=336]
arms:
  qk_norm: []
  no_qk_norm: [arch.qk_norm=false]
grid: {seed: [0, 1, 2]}
tune: true
baseline: qk_norm
margin: 0.01
claim: At equal parameters, depths 8, 20, 32 and 48 reach 2.168, 2.134, 2.153 and 2.175 (arXiv 2607.18363).
claims:
  no_qk_norm,rung=20_layers: It diverges.
