"""Classifiers of each request's cheapest mode, as trainer plug-ins. Ablations compare them with learning the costs."""

from typing import Any

import numpy as np
from lightgbm import LGBMClassifier
from sklearn.tree import DecisionTreeClassifier

from rrlab.learn.fitting import Fitting
from rrlab.learn.plugins import Predictor

TIE_BREAK_WEIGHT = 1e-6  # of a mode's median cost, which decides between equally probable modes


def encode_one_hot(fitting: Fitting, x: np.ndarray) -> np.ndarray:
    """Return the encoded features `x` with one column per label of each categorical feature."""
    columns = []
    for name, values in zip(fitting.encoding.names, x.T, strict=True):
        labels = fitting.encoding.labels.get(name)
        if labels:
            columns.append(values[:, None] == np.arange(len(labels)))
        else:
            columns.append(values[:, None])
    columns.append(np.zeros((len(x), 1)))  # the libraries need at least one column
    return np.hstack(columns)


def fit_classifier(fitting: Fitting, classifier: Any) -> Any:
    """Fit a scikit-learn `classifier` to the index of each request's cheapest mode, and return it."""
    return classifier.fit(encode_one_hot(fitting, fitting.x), np.nanargmin(fitting.costs, axis=1))


def build_requestrouter_tree(seed: int) -> DecisionTreeClassifier:
    """Return an unfitted decision tree with RequestRouter's hyperparameters."""
    return DecisionTreeClassifier(max_depth=5, class_weight="balanced", random_state=seed)


def winner_tree(fitting: Fitting) -> Predictor:
    """Fit RequestRouter's decision tree. The function's name is the policy's name in results."""
    return _fit_cost_predictor(fitting, build_requestrouter_tree(fitting.seed))


def winner_gbm(fitting: Fitting) -> Predictor:
    """Fit a LightGBM classifier. The function's name is the policy's name in results."""
    classifier = LGBMClassifier(n_estimators=64, num_leaves=8, random_state=fitting.seed, n_jobs=1, verbosity=-1)
    return _fit_cost_predictor(fitting, classifier)


def _fit_cost_predictor(fitting: Fitting, classifier: Any) -> Predictor:
    """Fit `classifier`, and return a predictor whose cost for a mode is the probability that it is not the cheapest."""
    fit_classifier(fitting, classifier)
    tie_breaks = TIE_BREAK_WEIGHT * fitting.median_relative_costs

    def predict_costs(x: np.ndarray) -> np.ndarray:
        class_probabilities = classifier.predict_proba(encode_one_hot(fitting, x))
        mode_probabilities = np.zeros((len(x), len(fitting.modes)))
        # LightGBM returns two columns even if it saw only one class.
        mode_probabilities[:, classifier.classes_] = class_probabilities[:, : len(classifier.classes_)]
        return 1 - mode_probabilities + tie_breaks

    return predict_costs
