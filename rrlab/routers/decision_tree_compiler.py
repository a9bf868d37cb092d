"""Compile a first-match list of rules into an equivalent shallow tree of single comparisons.

The requests that reach a node are described by a set of equivalence classes per feature (see `feature_partition`).
Each node greedily takes the test that minimises the number of rules that a sample of synthetic requests has left to
evaluate.
"""

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rrlab.routers.conditions import Condition, Conditions
from rrlab.routers.feature_partition import (
    SAMPLE_COUNT,
    Bitset,
    FeaturePartition,
    RuleMatches,
    iterate_bits,
    make_full_bitset,
)

MAX_COMPILED_RULES = 256  # a longer table stays a flat list, so that it loads quickly
MAX_DEPTH = 40
BRANCH_BUDGET_PER_RULE = 8


class DecisionBranch(NamedTuple):
    feature: str
    test: Condition
    if_true: DecisionNode
    if_false: DecisionNode


class ResidualRule(NamedTuple):
    """Refer to a rule, with those of its conditions that the branches above have not already tested."""

    conditions: Conditions
    rule_index: int


# A leaf lists the rules that remain to be evaluated in order.
type DecisionNode = DecisionBranch | list[ResidualRule]
# Maps each feature to the classes that a request can have at a node.
type _NodeClasses = dict[str, Bitset]


class _SplitCandidate(NamedTuple):
    # The rule evaluations left for the samples; ties go to the split with smaller and more balanced children.
    cost: tuple[int, int]
    feature: str
    test: Condition
    true_classes: Bitset
    false_classes: Bitset
    true_sample_count: int


def build_decision_tree(
    rule_conditions: Sequence[Conditions], results: Sequence[object], costly_feature: str | None = None
) -> DecisionNode:
    """Return a tree that gives every request the result of its first matching rule.

    Args:
        rule_conditions: The conditions of each rule. The last entry must be empty.
        results: The result of each rule. The tree need not distinguish rules whose results are equal.
        costly_feature: A feature that only the leaves test.
    """
    if len(rule_conditions) > MAX_COMPILED_RULES:
        return [ResidualRule(conditions, rule_index) for rule_index, conditions in enumerate(rule_conditions)]
    return _DecisionTreeCompiler(rule_conditions, results, costly_feature).build_root()


class _DecisionTreeCompiler:
    def __init__(
        self, rule_conditions: Sequence[Conditions], results: Sequence[object], costly_feature: str | None
    ) -> None:
        self._costly_feature = costly_feature
        self._rule_conditions = rule_conditions
        self._all_rules = make_full_bitset(len(rule_conditions))
        rng = random.Random(0)  # a fixed seed, so that a table always compiles to the same source
        features = dict.fromkeys(feature for conditions in rule_conditions for feature in conditions)
        self._partitions = {
            feature: FeaturePartition([conditions.get(feature) for conditions in rule_conditions], rng)
            for feature in features
        }
        self._rules_with_same_result = [_find_equal_results(results, result) for result in results]
        self._samples_reaching_rule = self._find_samples_reaching_rules()

    def build_root(self) -> DecisionNode:
        node_classes = {feature: partition.all_classes for feature, partition in self._partitions.items()}
        return self._build_node(node_classes, BRANCH_BUDGET_PER_RULE * len(self._rule_conditions), depth=0)

    def _build_node(self, node_classes: _NodeClasses, branch_budget: float, depth: int) -> DecisionNode:
        matches = self._match_rules(node_classes)
        rule_indices = list(iterate_bits(self._find_deciding_rules(matches.possible, matches.certain)))
        samples = self._find_samples(node_classes)
        split = None
        if len(rule_indices) > 1 and branch_budget >= 1 and depth < MAX_DEPTH and samples:
            candidates = self._generate_splits(node_classes, matches.possible, rule_indices, samples)
            split = min(candidates, key=lambda candidate: candidate.cost, default=None)
        if split is None:
            return [self._build_residual_rule(rule_index, node_classes) for rule_index in rule_indices]

        # The children divide the budget in proportion to their samples, and each gets at least a tenth.
        true_share = 0.1 + 0.8 * split.true_sample_count / samples.bit_count()
        child_budget = branch_budget - 1
        true_classes = node_classes | {split.feature: split.true_classes}
        false_classes = node_classes | {split.feature: split.false_classes}
        return DecisionBranch(
            split.feature,
            split.test,
            if_true=self._build_node(true_classes, child_budget * true_share, depth + 1),
            if_false=self._build_node(false_classes, child_budget * (1 - true_share), depth + 1),
        )

    def _generate_splits(
        self, node_classes: _NodeClasses, possible_rules: Bitset, rule_indices: list[int], samples: Bitset
    ) -> Iterator[_SplitCandidate]:
        """Yield every test that divides the node's classes of some feature into two non-empty sets."""
        for feature, partition in self._partitions.items():
            if feature == self._costly_feature:
                continue
            classes = node_classes[feature]
            certain_by_other_features = self._match_rules(node_classes, excluded_feature=feature).certain
            node_matches = RuleMatches(possible_rules, certain_by_other_features)
            # With a costly feature a node may stay undecided, and bisection would go on until the budget is spent.
            tests = {} if self._costly_feature else partition.make_bisecting_tests(classes)
            for rule_index in rule_indices:
                tests |= partition.atomic_tests[rule_index]
            for passing_classes, test in tests.items():
                true_classes = classes & passing_classes
                false_classes = classes & ~passing_classes
                if not true_classes or not false_classes:
                    continue
                true_rules = self._find_child_rules(node_matches, partition.match_rules(true_classes))
                false_rules = self._find_child_rules(node_matches, partition.match_rules(false_classes))
                true_samples = samples & partition.find_samples(true_classes)
                evaluation_count = self._count_evaluations(true_rules, true_samples)
                evaluation_count += self._count_evaluations(false_rules, samples & ~true_samples)
                cost = (evaluation_count, true_rules.bit_count() ** 2 + false_rules.bit_count() ** 2)
                yield _SplitCandidate(cost, feature, test, true_classes, false_classes, true_samples.bit_count())

    def _build_residual_rule(self, rule_index: int, node_classes: _NodeClasses) -> ResidualRule:
        """Drop the tests that every request at the node passes, and order the rest by ascending pass rate."""
        residual_conditions: Conditions = {}
        passing_sample_counts = {}
        for feature, condition in self._rule_conditions[rule_index].items():
            partition = self._partitions[feature]
            classes = node_classes[feature]
            atomic_tests = partition.atomic_tests[rule_index]
            remaining_tests = [test for passing_classes, test in atomic_tests.items() if classes & ~passing_classes]
            if not remaining_tests:
                continue
            residual_conditions[feature] = remaining_tests[0] if len(remaining_tests) == 1 else condition
            accepted_classes = classes & partition.accepted_classes[rule_index]
            passing_sample_counts[feature] = self._find_samples(node_classes | {feature: accepted_classes}).bit_count()
        ordered_features = sorted(residual_conditions, key=lambda feature: passing_sample_counts[feature])
        return ResidualRule({feature: residual_conditions[feature] for feature in ordered_features}, rule_index)

    def _match_rules(self, node_classes: _NodeClasses, excluded_feature: str | None = None) -> RuleMatches:
        possible_rules = self._all_rules
        certain_rules = self._all_rules
        for feature, partition in self._partitions.items():
            if feature != excluded_feature:
                matches = partition.match_rules(node_classes[feature])
                possible_rules &= matches.possible
                certain_rules &= matches.certain
        return RuleMatches(possible_rules, certain_rules)

    def _find_child_rules(self, node_matches: RuleMatches, feature_matches: RuleMatches) -> Bitset:
        return self._find_deciding_rules(
            node_matches.possible & feature_matches.possible, node_matches.certain & feature_matches.certain
        )

    def _find_deciding_rules(self, possible_rules: Bitset, certain_rules: Bitset) -> Bitset:
        """Return the possible rules up to the first certain one, less those directly before it with its result."""
        first_certain_rule = certain_rules & -certain_rules
        earlier_rules = possible_rules & (first_certain_rule - 1)
        conflicting_rules = earlier_rules & ~self._rules_with_same_result[first_certain_rule.bit_length() - 1]
        return (possible_rules & make_full_bitset(conflicting_rules.bit_length())) | first_certain_rule

    def _count_evaluations(self, rules: Bitset, samples: Bitset) -> int:
        """Count the rule evaluations of `samples` in a flat list of `rules`. The last rule needs no evaluation."""
        evaluated_rules = list(iterate_bits(rules))[:-1]
        return sum((samples & self._samples_reaching_rule[rule_index]).bit_count() for rule_index in evaluated_rules)

    def _find_samples(self, node_classes: _NodeClasses) -> Bitset:
        samples = make_full_bitset(SAMPLE_COUNT)
        for feature, classes in node_classes.items():
            samples &= self._partitions[feature].find_samples(classes)
        return samples

    def _find_samples_reaching_rules(self) -> list[Bitset]:
        """Return, for each rule, the samples that no earlier rule matches."""
        samples_by_rule = []
        unmatched_samples = make_full_bitset(SAMPLE_COUNT)
        for rule_index in range(len(self._rule_conditions)):
            samples_by_rule.append(unmatched_samples)
            accepted_classes = {
                feature: partition.accepted_classes[rule_index] for feature, partition in self._partitions.items()
            }
            unmatched_samples &= ~self._find_samples(accepted_classes)
        return samples_by_rule


def _find_equal_results(results: Sequence[object], result: object) -> Bitset:
    return sum(1 << rule_index for rule_index, other_result in enumerate(results) if other_result == result)
