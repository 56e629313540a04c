# No rule: every size has its own best rates.
name: standard
