"""Lengths as a server has them."""

import math
import random
import statistics

SIGMA = 1.0


def long_tailed(count: int, median: int) -> list[int]:
    """The quantiles of a log-normal distribution, shuffled. Of 64, the longest is 11 medians."""
    normal = statistics.NormalDist(sigma=SIGMA)
    lengths = [max(1, round(median * math.exp(normal.inv_cdf((i + 0.5) / count)))) for i in range(count)]
    return random.Random(0).sample(lengths, count)
