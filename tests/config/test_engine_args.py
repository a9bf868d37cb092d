from rrlab.config.engine_args import FlagGroup, get_flag, parse_flag_groups, remove_flags

ARGS = ["--max_model_len=512", "--no-enforce-eager", "--seed", "-1", "-tp", "2", "--tensor-parallel-size", "4"]


def test_flag_groups_have_normalized_names_and_original_arguments():
    assert parse_flag_groups(ARGS)[:3] == [
        FlagGroup("max-model-len", "512", ["--max_model_len=512"]),
        FlagGroup("enforce-eager", "off", ["--no-enforce-eager"]),
        FlagGroup("seed", "-1", ["--seed", "-1"]),
    ]


def test_get_flag_returns_last_value_of_any_alias():
    assert get_flag(ARGS, "tp", "tensor-parallel-size") == "4"
    assert get_flag(ARGS, "dtype") is None


def test_remove_flags_removes_their_values():
    assert remove_flags(ARGS, ["seed", "tp", "tensor-parallel-size"]) == ARGS[:2]
