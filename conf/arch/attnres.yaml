# Each sublayer attends over the outputs of all earlier ones (arXiv 2603.15031).
defaults: [vanilla, _self_]
name: attnres
stream: attnres
