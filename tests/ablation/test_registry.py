from rrlab.ablation.config import AblationConfig
from rrlab.ablation.registry import ABLATIONS


def test_every_ablation_has_a_config_field():
    assert list(ABLATIONS) == list(AblationConfig.model_fields)
