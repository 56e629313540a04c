# The three papers' architectures on one recipe, SATFormer's, at each way of matching.
common: [data=fineweb_edu, data.max_tokens=32e9, optim=adamw, schedule=cosine]
arms:
  vanilla: [arch=vanilla]
  satformer: [arch=satformer] # within 1% of vanilla by every measure, so one arm serves for all
  san_same_params: [arch=san, match=params]
  san_same_flops: [arch=san, match=flops]
  san_same_depth: [arch=san, match=depth]
  latin_same_params: [arch=latin, match=params, match.pin.layers=16] # a complete square
  latin_same_flops: [arch=latin, match=flops, match.pin.layers=16]
  latin_same_depth: [arch=latin, match=depth]
grid: {size: [130m, 340m, 760m, 1.3b], seed: [0, 1, 2]}
tune: true
baseline: vanilla
margin: 0.01
claim: Each paper makes its claim on a recipe of its own. Here all share one.
claims:
  satformer: A lower loss at every size (arXiv 2605.03953).
  san_same_params: Within 0.006 to 0.046 nats of its own control, by budget (arXiv 2607.18363).
  san_same_flops: 0.263 nats above its own control.
  san_same_depth: 0.470 nats above its own control.
  latin_same_params: Full attention alone is 1.68% worse at 700M (arXiv 2609.20269).
