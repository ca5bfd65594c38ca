"""Finds all the compile keys of an operation, without trying each of its millions of possible calls.

A call is a series of choices. Only a few of them affect a compile key, but only the kernel knows which. So the search
starts from a few scattered calls. From each call that compiles to something new, it goes on to those that differ in
one choice, and to those with the sizes at their extremes, since kernels look at products and ratios of sizes. Its cost
grows with the number of keys, not of calls.
"""

import random
from collections.abc import Callable, Collection, Hashable, Iterator

from hal.model.choices import LAYOUT, Choices

SCATTERED = 40


def explore(keys_of: Callable[[Choices], Collection[Hashable]], seen: set[Hashable]) -> None:
    """Call `keys_of` with enough choices to see each key that it has, and add those to `seen`."""
    keys_of(usual := Choices({}))  # to learn the call's options
    # An option can send a call to another kernel, and each kernel must be explored from the smallest sizes too.
    pending, queued = [*usual.option_combinations(), *_scattered()], set()
    for choices in pending:  # the list grows in this loop
        if not seen.issuperset(keys := keys_of(choices)):
            seen.update(keys)
            for neighbour in choices.neighbours():
                if (point := frozenset(neighbour.items())) not in queued:
                    queued.add(point)
                    pending.append(Choices(neighbour))


def _scattered() -> Iterator[Choices]:
    rng = random.Random(0)

    def aligned(name: str, count: int) -> int:
        """Choose at random, but keep tensors aligned: one misaligned tensor is enough to force the general kernel."""
        return 0 if name.startswith(LAYOUT) else rng.randrange(count)

    for _ in range(SCATTERED):
        yield Choices({}, aligned)
    for _ in range(SCATTERED // 2):
        yield Choices({}, lambda name, count: rng.randrange(count))
