# Forecast 1.3b for any architecture: satlab train -m sweep=ladder arch=NAME
# Five sizes, at about 8, 16 and 32 tokens per parameter. Each size's budgets share one trunk.
common: [data=fineweb_edu, data.max_tokens=32e9, schedule=wsd, param=mup, param.base=12m]
rungs:
  12m_x8: [size=12m, budget.tokens=100e6]
  12m_x16: [size=12m, budget.tokens=200e6]
  12m_x32: [size=12m, budget.tokens=400e6]
  18m_x8: [size=18m, budget.tokens=150e6]
  18m_x16: [size=18m, budget.tokens=300e6]
  18m_x32: [size=18m, budget.tokens=600e6]
  26m_x8: [size=26m, budget.tokens=200e6]
  26m_x16: [size=26m, budget.tokens=400e6]
  26m_x32: [size=26m, budget.tokens=800e6]
  50m_x8: [size=50m, budget.tokens=400e6]
  50m_x16: [size=50m, budget.tokens=800e6]
  50m_x32: [size=50m, budget.tokens=1600e6]
  86m_x8: [size=86m, budget.tokens=700e6]
  86m_x16: [size=86m, budget.tokens=1400e6]
  86m_x32: [size=86m, budget.tokens=2800e6]
arms:
  vanilla: [arch=vanilla]
takes_archs: true
grid: {seed: [0, 1, 2]}
branch: true
tune: {optim.lr: 0.004}
baseline: vanilla
forecast: 1.3b
