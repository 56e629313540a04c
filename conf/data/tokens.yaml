# @package _global_
# Token ids in .bin or .npy files, read where they are.
defaults:
  - override /tokenizer: gpt2
data:
  name: tokens
  path: null
  val_path: null
  dtype: null
  test_path: null
  max_tokens: null
  val_tokens: null
  workers: null
