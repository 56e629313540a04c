# The budget is satlab's choice.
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
arms:
  san: []
  plain_residual: [arch.residual=plain]
  rezero: [arch.residual=rezero]
  no_residual: [arch.residual=none]
  ordinary_norm: [arch.norm=rms]
  sandwich_norm: [arch.sandwich_norm=true]
  no_qk_norm: [arch.qk_norm=false]
grid: {seed: [0, 1, 2]}
tune: true
baseline: san
margin: 0.01
claim: A SAN needs its residual stream and QK-norm, and little else matters (arXiv 2607.18363).
claims:
  plain_residual: -0.001 nats.
  rezero: +0.003 nats.
  no_residual: +0.75 nats.
  sandwich_norm: -0.009 nats.
  no_qk_norm: It diverges.
