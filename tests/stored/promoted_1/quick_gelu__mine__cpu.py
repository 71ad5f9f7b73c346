import torch


def mine(x):
    return x * torch.sigmoid(1.702 * x)
