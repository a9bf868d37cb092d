"""Partition one feature's values into equivalence classes, for the decision tree compiler.

Two values are in the same class if no rule distinguishes them. Sets of classes, rules and samples are bitsets.
"""

import math
import random
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

from rrlab.routers.conditions import Condition, Range, is_label_condition

SAMPLE_COUNT = 512
MIN_LABELS_TO_BISECT = 4

type Bitset = int


class RuleMatches(NamedTuple):
    """Hold the rules that match some request of a set (`possible`), and those that match all of them (`certain`)."""

    possible: Bitset
    certain: Bitset


def iterate_bits(bitset: Bitset) -> Iterator[int]:
    """Yield the index of each set bit, in ascending order."""
    while bitset:
        yield (bitset & -bitset).bit_length() - 1
        bitset &= bitset - 1


def make_full_bitset(size: int) -> Bitset:
    """Return the bitset of the indices 0 to `size` - 1."""
    return (1 << size) - 1


class FeaturePartition:
    """Hold the equivalence classes of one feature, and the class that each synthetic sample request has.

    Args:
        conditions: Each rule's condition on the feature, or None if the rule does not read it.
        rng: The generator that draws the samples.

    Attributes:
        all_classes: Every class. The last one stands for a missing value or a label that no rule names.
        accepted_classes: For each rule, the classes that meet its condition.
        atomic_tests: For each rule, the single comparisons in its condition, keyed by the classes that pass them.
    """

    def __init__(self, conditions: list[Condition | None], rng: random.Random) -> None:
        # The compiler repeats these queries at many nodes. The caches are per instance, so they are freed with it.
        self.find_passing_classes = cache(self._find_passing_classes)
        self.match_rules = cache(self._match_rules)
        self.find_samples = cache(self._find_samples)

        tests_by_rule = [_split_into_atomic_tests(condition) for condition in conditions]
        all_tests = [test for tests in tests_by_rule for test in tests]
        self._is_categorical = any(map(is_label_condition, all_tests))
        class_starts = {value for test in all_tests for value in _list_class_starts(test)}
        if not self._is_categorical:
            class_starts = {-math.inf, *class_starts}
        self._representatives = [*sorted(class_starts), math.nan]

        self.all_classes = make_full_bitset(len(self._representatives))
        self.accepted_classes = [
            self.all_classes if condition is None else self.find_passing_classes(condition) for condition in conditions
        ]
        self.atomic_tests = [{self.find_passing_classes(test): test for test in tests} for tests in tests_by_rule]
        self._samples_by_class = self._draw_samples(rng)

    def make_bisecting_tests(self, classes: Bitset) -> dict[Bitset, Condition]:
        """Return a test for half of the labels in `classes`, which needs fewer comparisons than one test per label.

        The result has the form of an entry of `atomic_tests`. It is empty for a numeric feature or few labels.
        """
        if not self._is_categorical:
            return {}
        named_classes = classes & (self.all_classes >> 1)
        labels = [self._representatives[class_index] for class_index in iterate_bits(named_classes)]
        if len(labels) < MIN_LABELS_TO_BISECT:
            return {}
        test = frozenset(labels[: len(labels) // 2])
        return {self.find_passing_classes(test): test}

    def _draw_samples(self, rng: random.Random) -> list[Bitset]:
        # A label that no rule names is common, but a missing number is not, so its class gets no samples.
        sampled_class_count = len(self._representatives)
        if not self._is_categorical:
            sampled_class_count -= 1
        samples_by_class = [0] * len(self._representatives)
        for sample_index, class_index in enumerate(rng.choices(range(sampled_class_count), k=SAMPLE_COUNT)):
            samples_by_class[class_index] |= 1 << sample_index
        return samples_by_class

    def _find_samples(self, classes: Bitset) -> Bitset:
        return sum(self._samples_by_class[class_index] for class_index in iterate_bits(classes))

    def _find_passing_classes(self, condition: Condition) -> Bitset:
        is_passing = condition.contains if isinstance(condition, Range) else condition.__contains__
        return sum(1 << class_index for class_index, value in enumerate(self._representatives) if is_passing(value))

    def _match_rules(self, classes: Bitset) -> RuleMatches:
        possible_rules = 0
        certain_rules = 0
        for rule_index, accepted_classes in enumerate(self.accepted_classes):
            shared_classes = accepted_classes & classes
            if shared_classes:
                possible_rules |= 1 << rule_index
                if shared_classes == classes:
                    certain_rules |= 1 << rule_index
        return RuleMatches(possible_rules, certain_rules)


def _split_into_atomic_tests(condition: Condition | None) -> list[Condition]:
    if condition is None:
        return []
    if isinstance(condition, Range) and condition.min is not None and condition.max is not None:
        return [Range(min=condition.min), Range(max=condition.max)]
    return [condition]


def _list_class_starts(atomic_test: Condition) -> Iterable[Any]:
    """Return the lowest value of each class that `atomic_test` creates. That value represents the class."""
    if not isinstance(atomic_test, Range):
        return atomic_test
    if atomic_test.max is not None:
        return [math.nextafter(atomic_test.max, math.inf)]
    if atomic_test.min is not None:
        return [atomic_test.min]
    return []
