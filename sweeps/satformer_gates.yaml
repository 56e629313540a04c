# The gate's released options, and the three ways in which a summary of the paper describes it otherwise.
common: [arch=satformer, size=130m, data=fineweb_edu, data.max_tokens=32e9, optim=adamw, schedule=cosine]
arms:
  relu: []
  no_gate: [arch.values=none]
  sigmoid: [arch.gate.activation=sigmoid]
  tanh: [arch.gate.activation=tanh]
  identity: [arch.gate.activation=identity]
  softmax: [arch.gate.activation=softmax]
  softmax_sigmoid: [arch.gate.activation=softmax_sigmoid]
  bias: [arch.gate.bias=true]
  last_3_layers: [arch.gate.last_layers=3]
  hidden_layer: [arch.gate.hidden=32]
  shared_by_tokens: [arch.gate.shared=true]
  into_output: [arch.gate.enters=output]
grid: {seed: [0, 1, 2]}
tune: true
baseline: relu
margin: 0.005
claim: A ReLU gate for each token and head lowers the loss (arXiv 2605.03953).
claims:
  no_gate: A higher loss.
