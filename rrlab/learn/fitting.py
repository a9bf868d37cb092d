"""The training data that trainers and plug-ins receive."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from rrlab.learn.binning import Binning, build_encoding
from rrlab.routers.feature_batch import Encoding, FeatureBatch

MAX_UNMEASURED_SHARE = 0.1  # of the requests, for a mode that contributes to their cost scale


@dataclass(frozen=True)
class Fitting:
    """The requests that a router may learn from. docs/plugins.md lists the attributes that plug-ins may rely on.

    Attributes:
        features: One row per request.
        costs: Requests x modes, NaN where unmeasured.
        modes: The mode names, in the order of the columns of `costs`.
        groups: Each request's group. A split must keep the requests of one group together.
        seed: The seed for every random choice.
    """

    features: pd.DataFrame
    costs: np.ndarray
    modes: tuple[str, ...]
    groups: np.ndarray
    seed: int

    @cached_property
    def encoding(self) -> Encoding:
        return build_encoding(self.features)

    def encode(self, features: pd.DataFrame) -> np.ndarray:
        """Return other requests' `features` in the encoding of `x`."""
        return self.encoding.encode(FeatureBatch(features))

    @cached_property
    def x(self) -> np.ndarray:
        """Return requests x features as floats: a label is its index in `encoding.labels`, and missing is NaN."""
        return self.encode(self.features)

    @cached_property
    def binning(self) -> Binning:
        return Binning.from_features(self.encoding, self.x)

    @cached_property
    def bins(self) -> np.ndarray:
        """Return requests x features: the bin of each value of `x`."""
        return self.binning.assign_bins(self.x)

    @cached_property
    def cost_scales(self) -> np.ndarray:
        """Return each request's geometric mean cost over the modes that were measured on nearly all requests."""
        is_widely_measured = np.isnan(self.costs).mean(axis=0) <= MAX_UNMEASURED_SHARE
        log_costs = np.log(np.maximum(self.costs[:, is_widely_measured], 1e-9))
        return np.exp(np.nanmean(log_costs, axis=1))

    @cached_property
    def relative_costs(self) -> np.ndarray:
        """Return `costs` divided by `cost_scales`, which cancels the noise that a request's modes share."""
        return self.costs / self.cost_scales[:, None]

    @cached_property
    def median_relative_costs(self) -> np.ndarray:
        """Return each mode's median relative cost."""
        return np.nanmedian(self._fill_unmeasured_modes(), axis=0)

    @cached_property
    def huber_deltas(self) -> np.ndarray:
        """Return, per mode, the distance from a prediction beyond which a relative cost is an outlier."""
        deviations = np.abs(self._fill_unmeasured_modes() - self.median_relative_costs)
        return np.maximum(1.5 * np.nanmedian(deviations, axis=0), 0.1 * self.median_relative_costs)

    def compute_mean_weights(self, predicted_scales: np.ndarray) -> np.ndarray:
        """Return weights under which the mean of `relative_costs` ranks modes by expected cost, not expected ratio.

        For that, the weights must be proportional to `cost_scales`. Dividing them by any function of the features
        preserves the ranking, and this power of `predicted_scales` keeps a few long requests from dominating the fit.
        """
        weights = self.cost_scales / predicted_scales**0.75
        return weights / weights.mean()

    def _fill_unmeasured_modes(self) -> np.ndarray:
        """Return `relative_costs`, with 1 in the columns that hold no measurement."""
        return np.where(np.isnan(self.relative_costs).all(axis=0), 1.0, self.relative_costs)
