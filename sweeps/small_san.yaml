# For two CPU cores, with 0.8M tokens a run. Give the data on the command line.
common: [size=tiny, size.d_model=64, size.heads=2, size.kv_heads=1, size.layers=10, size.d_ff=256,
  match.reference=san, optim=muon, schedule=wsd, mask_documents=true, z_loss=1e-4, budget.steps=400,
  val_every=400, trainer.compile=true]
arms:
  san: [arch=san]
  ffn_same_params: [arch=san_ffn, match=params]
  ffn_same_flops: [arch=san_ffn, match=flops]
  ffn_same_depth: [arch=san_ffn, match=depth]
seeds: {min: 3, max: 12}
tune: {optim.adam_lr: 0.016}
baseline: san
margin: 0.01
claim: At equal parameters, attention alone nearly matches a block with a feed-forward (arXiv 2607.18363).
claims:
  ffn_same_params: -0.006 nats at 24m and 105B tokens, but +0.045 at width 256.
  ffn_same_flops: -0.263 nats.
  ffn_same_depth: -0.470 nats.
