defaults: [custom, _self_]
target: multi_token.py:MultiToken
weight: 0.3
late_weight: 0.1 # for the last third of the steps
