# The paper's widths and depths. The heads and the budget are satlab's choice.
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
rungs:
  256x10: [size.d_model=256, size.layers=10, size.heads=4, size.kv_heads=2, size.d_ff=1024]
  384x14: [size.d_model=384, size.layers=14, size.heads=6, size.kv_heads=3, size.d_ff=1536]
  512x20: [size.d_model=512, size.layers=20, size.heads=8, size.kv_heads=4, size.d_ff=2048]
  640x26: [size.d_model=640, size.layers=26, size.heads=10, size.kv_heads=5, size.d_ff=2560]
  768x32: [size.d_model=768, size.layers=32, size.heads=12, size.kv_heads=6, size.d_ff=3072]
arms:
  ffn: [arch=san_ffn]
  san: [arch=san]
grid: {seed: [0, 1, 2]}
tune: true
baseline: ffn
margin: 0.01
claim: SAN's gap at equal parameters levels off at about 0.02 nats (arXiv 2607.18363).
claims:
  san,rung=256x10: -0.045 nats.
  san,rung=384x14: +0.007 nats.
  san,rung=512x20: +0.020 nats.
  san,rung=640x26: +0.022 nats.
  san,rung=768x32: +0.020 nats.
