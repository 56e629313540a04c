# @package _global_
# A file, folder or glob of text, JSON Lines, JSON, CSV, Parquet or Arrow.
defaults:
  - override /tokenizer: bpe
data:
  name: files
  path: null
  val_path: null
  format: null
  encoding: utf-8
  separator: null
  quotes: null
  column: text
  template: null
  group_by: null
  test_path: null
  max_tokens: null
  val_tokens: null
  workers: null
