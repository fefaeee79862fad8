import numpy as np


def skewed(seed, layers=4, experts=64, sigma=0.7):
    return np.random.default_rng(seed).lognormal(4, sigma, (layers, experts))


def window(rng, rates, steps=16):
    return rng.poisson(rates, (steps, *rates.shape))
