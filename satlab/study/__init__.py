"""One pipeline from a table of results to verdicts and a report, led by `compare`. No torch."""
