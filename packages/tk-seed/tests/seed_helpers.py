import random

import numpy as np
import torch


def draws():
    """One Gaussian from each generator, which leaves a second one cached in each."""
    return random.gauss(0, 1), np.random.randn(), torch.randn(1, dtype=torch.float64).item()


def uniforms():
    return random.random(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()


def all_differ(*groups):
    values = [value for group in groups for value in group]
    return len(set(values)) == len(values)
