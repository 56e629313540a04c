# A rung of the `ladder` sweep, with the vocabulary, context and head size of the larger sizes.
d_model: 384
layers: 6
heads: 6
kv_heads: ${.heads}
d_ff: 1536
preset: # what other keys default to at this size
  reference: vanilla
  vocab_size: 32000
  seq_len: 4096
  batch_tokens: 131_072
  budget_tokens: 500_000_000
  adamw_lr: 2.0e-3
  muon_lr: 0.02
