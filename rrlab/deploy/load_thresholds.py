"""Choose the thresholds that a hand-written table has on `concurrency`, by simulating its engines on one GPU."""

from collections.abc import Callable

from rrlab.deploy.demand import Target, get_best_mode
from rrlab.deploy.layout_search import LayoutSearch, iterate_thresholds
from rrlab.deploy.prediction import GainPredictor
from rrlab.deploy.tables import count_engines
from rrlab.evaluate.scoring import PolicyScorer
from rrlab.features.names import CONCURRENCY
from rrlab.learn.coordinate_descent import list_thresholds
from rrlab.routers.rule_table import RuleTable


def choose_load_thresholds(
    scorer: PolicyScorer,
    predictor: GainPredictor,
    target: Target,
    table: RuleTable,
    is_permitted: Callable[[RuleTable], bool],
) -> RuleTable:
    """Return `table` with each such threshold at its best value under `target`, in one pass over them.

    The result is `table` itself if no threshold moves, if it runs in one engine, or if it cannot be simulated.

    Args:
        scorer: Holds the timings to choose on.
        predictor: Simulates from the same timings.
        target: The load.
        table: The rules to change.
        is_permitted: Tells whether a changed table may be chosen.
    """
    thresholds = [threshold for threshold in list_thresholds(table) if threshold.feature == CONCURRENCY]
    best_mode = get_best_mode(scorer, target.load)
    simulator = predictor.create_simulator(table, {best_mode}) if thresholds else None
    if simulator is None or count_engines(scorer, [scorer.matrix.modes.index(mode) for mode in table.modes]) == 1:
        return table
    search = LayoutSearch(scorer, simulator, target, simulator.create_single_layout(best_mode, 1))
    if not search.has_loads:
        return table
    best_score = search.score_layout(predictor.build_layout(table, simulator))
    for threshold in thresholds:
        for count in iterate_thresholds(simulator.max_concurrency):
            candidate = threshold.replace_value(table, count + 1 if threshold.side == "min" else count)
            if not is_permitted(candidate):
                continue
            score = search.score_layout(predictor.build_layout(candidate, simulator))
            if score.improves_on(best_score):
                table = candidate
                best_score = score
    return table
