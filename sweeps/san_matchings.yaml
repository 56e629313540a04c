# SAN against the same block with a feed-forward. The thin, deep control is not in the paper.
# The recipe is the paper's, but for the form of Muon.
common:
  - size=24m
  - match.reference=san
  - match.causal_flops=false # as the paper counts
  - data=hf
  - data.path=PleIAs/SYNTH
  - data.template={query}\n{synthetic_reasoning}\n{synthetic_answer}
  - data.max_tokens=105e9
  - batch.tokens=1048576
  - optim=muon
  - schedule=wsd
  - mask_documents=true
  - z_loss=1e-4
  - budget.tokens=105e9
arms:
  san: [arch=san]
  ffn_same_params: [arch=san_ffn, match=params]
  ffn_same_flops: [arch=san_ffn, match=flops]
  ffn_same_depth: [arch=san_ffn, match=depth]
  ffn_thin_deep: [arch=san_ffn, match=params, "match.vary=[width,ffn]"]
grid: {seed: [0, 1, 2]}
tune: true
baseline: san
margin: 0.01
claim: At equal parameters, attention alone nearly matches a block with a feed-forward (arXiv 2607.18363).
claims:
  ffn_same_params: -0.006 nats, without one unstable seed.
  ffn_same_flops: -0.263 nats, with 9 layers.
  ffn_same_depth: -0.470 nats.
