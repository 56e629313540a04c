# Fit the arm to the reference's parameters.
name: params
reference: ${size.preset.reference}
vary: null # knobs in order; by default [layers, ffn, width]
pin:
  layers: null
  d_ff: null
  d_model: null
tolerance: 0.01
count: total # total, active; they differ for experts
count_embedding: false
causal_flops: true # false also counts the half of attention that the mask hides, as papers do
