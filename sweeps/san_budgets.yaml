# The paper has no run of 15B tokens. A scaling fit needs a fourth budget.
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

arms:
  ffn: [arch=san_ffn]
  san: [arch=san]
grid: {budget.tokens: [5_000_000_000, 15_000_000_000, 30_000_000_000, 105_000_000_000], seed: [0, 1, 2]}
tune: true
baseline: ffn
margin: 0.01
claim: >-
  SAN's gap at equal parameters closes with training: under Muon, +0.029 nats at 5B tokens,
  +0.019 at 30B and +0.006 at 105B (arXiv 2607.18363).
