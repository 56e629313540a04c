# The two methods without a skip path, at size L. The teacher has distill_multi30k's recipe.
command: distill
common: [pairs=files, pairs.max_length=24, teacher.epochs=6, teacher.lr=3e-3, teacher.warmup=200,
  teacher.cooldown=0.5, batch.sequences=128, schedule.warmup=0.05, student.size=l]
arms:
  encoder_alrr: [student.method=alrr, "budget.steps=100,400,1600"]
  encoder_elr: [student.method=elr, "budget.steps=100,400,1600"]
tune: {optim.lr: [0.001, 0.003, 0.009], seed: 100, budget_share: 0.1}
claim: Feed-forward nets can replace self-attention but not cross-attention (arXiv 2311.10642).
claims:
  encoder_alrr: 95% at L
  encoder_elr: 77% at L
