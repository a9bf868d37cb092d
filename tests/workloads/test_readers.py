import json

import pytest

from rrlab import InputError
from rrlab.workloads.readers import read_requests

VALID_RECORD = {"request_id": 1, "messages": [{"role": "user", "content": "hi"}], "max_tokens": 4}


@pytest.fixture
def spreadsheet_path(tmp_path):
    path = tmp_path / "q.csv"
    path.write_text('Prompt;Answer \r\n"Say 007;\nnow";007\r\n;\r\nChat;\r\nChat;\r\n', "utf-8-sig")
    return path


@pytest.fixture
def custom_columns_path(tmp_path):
    path = tmp_path / "r.csv"
    path.write_text("Instruction,label\nSay yes,yes\n")
    return path


def test_spreadsheet_cells_are_read_as_text(spreadsheet_path):
    first, second, _ = read_requests(spreadsheet_path, max_tokens=8)
    assert first.messages[-1]["content"] == "Say 007;\nnow"
    assert first.answer == "007"
    assert first.max_tokens == 8
    assert second.answer is None


def test_repeated_prompts_share_group(spreadsheet_path):
    first, second, third = read_requests(spreadsheet_path, max_tokens=8)
    assert first.group is None
    assert second.group is not None
    assert second.group == third.group


def test_missing_max_tokens_is_rejected(spreadsheet_path):
    with pytest.raises(InputError, match="line 2: has no max_tokens"):
        read_requests(spreadsheet_path)


def test_each_sharegpt_user_turn_is_request(tmp_path):
    speakers = ["system", "human", "gpt", "human", "gpt"]
    turns = [{"from": speaker, "value": str(index)} for index, speaker in enumerate(speakers)]
    (tmp_path / "s.json").write_text(json.dumps([{"id": "c", "conversations": turns}]))
    first, second = read_requests(tmp_path / "s.json", max_tokens=8)
    assert [message["role"] for message in second.messages] == ["system", "user", "assistant", "user"]
    assert first.messages == second.messages[:2]
    assert first.group == second.group == "c"


def test_record_cannot_name_scorer_function(tmp_path):
    (tmp_path / "r.jsonl").write_text('{"prompt": "x", "answer": "y", "scorer": "operator:eq"}')
    with pytest.raises(InputError, match="unknown scorer"):
        read_requests(tmp_path / "r.jsonl", max_tokens=8)


def test_scorer_function_applies_to_records_without_scorer(tmp_path):
    (tmp_path / "r.jsonl").write_text(
        '{"prompt": "a", "answer": "y"}\n{"prompt": "b", "answer": "y", "scorer": "exact"}'
    )
    requests = read_requests(tmp_path / "r.jsonl", max_tokens=8, scorer="operator:eq")
    assert [request.score_output("Y.") for request in requests] == [0, 1]


def test_missing_prompt_error_lists_columns_and_remedy(custom_columns_path):
    with pytest.raises(InputError, match=r"'instruction', 'label'\..*workload\.columns"):
        read_requests(custom_columns_path, max_tokens=5)


def test_columns_map_to_request_fields(custom_columns_path):
    [request] = read_requests(custom_columns_path, max_tokens=5, columns={"prompt": "instruction", "answer": "label"})
    assert request.messages[0]["content"] == "Say yes"
    assert request.answer == "yes"


def test_missing_mapped_column_is_rejected(custom_columns_path):
    with pytest.raises(InputError, match="no column 'gold'"):
        read_requests(custom_columns_path, max_tokens=5, columns={"answer": "gold"})


@pytest.mark.parametrize(
    ("invalid_record", "message"),
    [
        (VALID_RECORD, "request_id '1' is already on line 1"),
        ({"request_id": 2, "max_tokens": 1}, "needs `messages`, `prompt`"),
        (VALID_RECORD | {"request_id": 2, "scorer": "bleu"}, "unknown scorer"),
    ],
)
def test_error_names_invalid_line(tmp_path, invalid_record, message):
    (tmp_path / "r.jsonl").write_text(f"{json.dumps(VALID_RECORD)}\n\n{json.dumps(invalid_record)}\n")
    with pytest.raises(InputError, match=f"r.jsonl, line 3: {message}"):
        read_requests(tmp_path / "r.jsonl")


def test_scorer_name_ignores_case(tmp_path):
    (tmp_path / "r.csv").write_text("prompt,answer,scorer\nAdd,3,Numeric\n")
    assert read_requests(tmp_path / "r.csv", max_tokens=5)[0].scorer == "numeric"
