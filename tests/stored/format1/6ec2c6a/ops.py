import torch.nn.functional as F


def shift(x):
    return F.pad(x, (0, 0, 2, 0))[:, :-2]
