# Each block reads a learned average of all earlier blocks' outputs (arXiv 2402.02622).
defaults: [vanilla, _self_]
name: denseformer
stream: denseformer
