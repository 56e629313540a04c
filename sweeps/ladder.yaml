# Forecast 1.3b for any architecture: satlab train -m sweep=ladder arch=NAME
# Five sizes, at about 10, 20 and 40 tokens per parameter. Each size's budgets share one trunk.
common: [data=fineweb_edu, data.max_tokens=32e9, schedule=wsd, param=mup, param.base=12m]
rungs:
  12m_x10: [size=12m, budget.tokens=125e6]
  12m_x20: [size=12m, budget.tokens=250e6]
  12m_x40: [size=12m, budget.tokens=500e6]
  18m_x10: [size=18m, budget.tokens=187.5e6]
  18m_x20: [size=18m, budget.tokens=375e6]
  18m_x40: [size=18m, budget.tokens=750e6]
  26m_x10: [size=26m, budget.tokens=250e6]
  26m_x20: [size=26m, budget.tokens=500e6]
  26m_x40: [size=26m, budget.tokens=1000e6]
  50m_x10: [size=50m, budget.tokens=500e6]
  50m_x20: [size=50m, budget.tokens=1000e6]
  50m_x40: [size=50m, budget.tokens=2000e6]
  86m_x10: [size=86m, budget.tokens=875e6]
  86m_x20: [size=86m, budget.tokens=1750e6]
  86m_x40: [size=86m, budget.tokens=3500e6]
arms:
  vanilla: [arch=vanilla]
takes_archs: true
grid: {seed: [0, 1, 2]}
branch: true
tune: {optim.lr: [0.002, 0.004, 0.008], seed: 100, budget_share: 1, carry: true}
baseline: vanilla
forecast: 1.3b
