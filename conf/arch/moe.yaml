# A dropless mixture of experts in place of each feed-forward.
defaults: [vanilla, _self_]
name: moe
ffn: moe
