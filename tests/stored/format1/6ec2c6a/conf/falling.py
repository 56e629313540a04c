def falling(step, steps):
    return 1 - 0.5 * step / steps
