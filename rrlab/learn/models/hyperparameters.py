"""The cost models' hyperparameters, apart from the models so that reading them loads no training library.

The field names are keys in the params file.
"""

from pydantic import Field

from rrlab.config.base import Settings
from rrlab.routers.kernels import MAX_LEAVES


class GbmHyperparameters(Settings):
    trees: int = Field(default=64, ge=1, le=2000)  # per mode
    leaves: int = Field(default=8, ge=2, le=MAX_LEAVES)
    learning_rate: float = Field(default=0.13, gt=0, le=1)
    least_leaf: int = Field(default=20, ge=1)  # the minimum number of requests in a leaf
    l2: float = Field(default=10.0, ge=0)


class MlpHyperparameters(Settings):
    members: int = Field(default=3, ge=1, le=16)  # the number of networks in the ensemble
    width: int = Field(default=32, ge=2, le=256)
    steps: int = Field(default=500, ge=1, le=100_000)
    learning_rate: float = Field(default=0.02, gt=0, le=0.1)
    weight_decay: float = Field(default=1.0, ge=0, le=10)
