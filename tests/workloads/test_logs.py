import gzip
import json

import pandas as pd
import pytest

from rrlab import InputError
from rrlab.workloads.readers import read_requests

SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "Hello"}
REPLY = {"role": "assistant", "content": "Hi"}
SHAREGPT_TURNS = [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Hi"}]
CHAT_BODY = {"model": "m", "messages": [QUESTION], "max_tokens": 32, "top_p": 0.5}
SPEND_LOG = {"call_type": "acompletion", "spend": 0, "messages": {}, "proxy_server_request": CHAT_BODY}
SETTINGS = {
    "temperature": 0.7,
    "seed": 2**53 + 1,
    "ignore_eos": False,
    "stop": ["a", "b"],
    "response_format": {"type": "json_object"},
    "grammar": "[0-9]",
}


@pytest.fixture
def read_bodies(tmp_path):
    """Return a function that writes records as JSON Lines, and returns the bodies of their requests."""

    def write_and_read(*records):
        path = tmp_path / "r.jsonl"
        path.write_text("\n".join(map(json.dumps, records)))
        return [request.build_body() for request in read_requests(path, max_tokens=8)]

    return write_and_read


@pytest.mark.parametrize(
    "record",
    [
        {"system": "Be brief.", "conversations": SHAREGPT_TURNS},
        {"system_prompt": "Be brief.", "messages": SHAREGPT_TURNS},
        {"system": "Be brief.", "conversations": [{"from": "system", "value": "Be brief."}, *SHAREGPT_TURNS]},
        {"conversation": [SYSTEM, QUESTION | {"language": "English"}, REPLY]},
        {"conversation": [{"system": "Be brief.", "input": "Hello", "output": "Hi"}]},
        {"messages": [SYSTEM, QUESTION, REPLY | {"weight": 1}]},
        {"system": "Be brief.", "messages": [QUESTION]},
        {"prompt": [SYSTEM, QUESTION], "completion": [REPLY]},
        {"system": "Be brief.", "instruction": "Hello", "input": "", "output": "Hi"},
        {"custom_id": "a", "url": "/v1/responses", "body": {"instructions": "Be brief.", "input": "Hello"}},
    ],
)
def test_chat_file_gives_system_prompt_and_question(read_bodies, record):
    [body] = read_bodies(record)
    assert body["messages"] == [SYSTEM, QUESTION]


def test_alpaca_history_and_input_are_sent(read_bodies):
    [body] = read_bodies({"instruction": "Add", "input": "1 2", "output": "3", "history": [["Hello", "Hi"]]})
    assert body["messages"] == [QUESTION, REPLY, {"role": "user", "content": "Add\n1 2"}]


def test_removed_reply_is_reported(read_bodies, caplog):
    read_bodies({"messages": [QUESTION, REPLY]})
    assert "final reply is not sent, in 1 of the records" in caplog.text


def test_prefill_is_kept(read_bodies):
    [body] = read_bodies({"messages": [QUESTION, REPLY], "continue_final_message": True})
    assert body["messages"] == [QUESTION, REPLY]
    assert body["continue_final_message"] is True


def test_sharegpt_tool_turns_become_tool_calls(read_bodies):
    call = {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'}
    turns = [SHAREGPT_TURNS[0], call, {"from": "observation", "value": "2"}, *reversed(SHAREGPT_TURNS)]
    _, body = read_bodies({"conversations": turns, "tools": '[{"name": "f"}]'})
    [tool_call] = body["messages"][1]["tool_calls"]
    assert tool_call["function"] == {"name": "f", "arguments": '{"x": 1}'}
    assert body["messages"][2] == {"role": "tool", "content": "2", "tool_call_id": tool_call["id"]}
    assert body["tools"] == [{"type": "function", "function": {"name": "f"}}]


def test_blank_tools_are_not_sent(read_bodies):
    [body] = read_bodies({"conversations": SHAREGPT_TURNS, "tools": "", "system": ""})
    assert body == {"messages": [QUESTION], "max_tokens": 8, "temperature": 0}


def test_unknown_speaker_is_rejected(read_bodies):
    with pytest.raises(InputError, match="line 1: a turn has the unknown speaker 'Alice'"):
        read_bodies({"conversations": [{"from": "Alice", "value": "Hello"}]})


@pytest.mark.parametrize(
    "record",
    [
        SPEND_LOG,
        SPEND_LOG | {"messages": "{}", "proxy_server_request": json.dumps(CHAT_BODY)},
        {
            "call_type": "acompletion",
            "messages": [QUESTION],
            "model_parameters": {"max_tokens": 32, "extra_body": {"top_p": 0.5}},
        },
    ],
)
def test_litellm_log_gives_the_original_request(read_bodies, record):
    assert read_bodies(record) == [{"messages": [QUESTION], "max_tokens": 32, "temperature": 0, "top_p": 0.5}]


@pytest.mark.parametrize(
    ("call_type", "body", "cause"),
    [
        ("aembedding", {"input": "Hello"}, "another API"),
        ("acompletion", {}, "store_prompts_in_spend_logs"),
        ("acompletion", {"messages": [QUESTION | {"content": "redacted-by-litellm"}]}, "redacted"),
        ("acompletion", {"messages": [QUESTION | {"content": "a... (litellm_truncated skipped 9"}]}, "truncated"),
        ("aresponses", {"input": "Hello", "previous_response_id": "r"}, "stored state"),
    ],
)
def test_record_that_cannot_be_replayed_is_skipped_with_its_cause(read_bodies, caplog, call_type, body, cause):
    record = SPEND_LOG | {"call_type": call_type, "proxy_server_request": body}
    assert len(read_bodies(SPEND_LOG, record)) == 1
    assert cause in caplog.text
    with pytest.raises(InputError, match=f"holds no requests.*{cause}"):
        read_bodies(record)


def test_responses_request_becomes_chat_request(read_bodies):
    item = {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]}
    [body] = read_bodies({"input": [item], "max_output_tokens": 5, "text": {"format": {"type": "json_object"}}})
    assert body["messages"] == [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    assert body["max_tokens"] == 5
    assert body["response_format"] == {"type": "json_object"}


@pytest.mark.parametrize("name", ["r.csv", "r.csv.gz", "r.parquet"])
def test_table_cells_get_the_types_of_their_fields(tmp_path, name):
    table = pd.DataFrame([{"messages": [QUESTION], "max_tokens": 4, **SETTINGS}])
    if name.endswith("parquet"):
        table.to_parquet(tmp_path / name)
    else:
        table.to_csv(tmp_path / name, index=False)
    [request] = read_requests(tmp_path / name)
    expected_body = {"messages": [QUESTION], "max_tokens": 4, **SETTINGS}
    assert json.dumps(request.build_body(), sort_keys=True) == json.dumps(expected_body, sort_keys=True)


def test_spreadsheet_settings_are_converted(tmp_path):
    (tmp_path / "r.csv").write_text("Prompt;Max Tokens;Top P;Ignore EOS;Stop\nHello;4;0,9;TRUE;END\n")
    [request] = read_requests(tmp_path / "r.csv")
    expected_settings = {"max_tokens": 4, "temperature": 0, "top_p": 0.9, "ignore_eos": True, "stop": "END"}
    assert request.build_body() == {"messages": [QUESTION], **expected_settings}


def test_compressed_json_list_is_read(tmp_path):
    (tmp_path / "r.json.gz").write_bytes(gzip.compress(json.dumps([CHAT_BODY]).encode()))
    assert read_requests(tmp_path / "r.json.gz")[0].messages == [QUESTION]


def test_json_settings_are_unmodified(read_bodies):
    body = {"max_tokens": 4, "messages": [QUESTION], "stop": "[]", "temperature": 1, "top_p": 1.0}
    assert json.dumps(read_bodies(body), sort_keys=True) == json.dumps([body], sort_keys=True)


def test_invalid_setting_is_rejected(read_bodies):
    with pytest.raises(InputError, match="line 1: temperature: Input should be a valid number"):
        read_bodies(CHAT_BODY | {"temperature": "warm"})


def test_workbook_cells_get_the_types_of_their_fields(tmp_path):
    fields = {"max_tokens": 4, "temperature": 0.7, "seed": 5, "ignore_eos": True}
    pd.DataFrame([{"prompt": "Hello", **fields}]).to_excel(tmp_path / "r.xlsx", index=False)
    assert read_requests(tmp_path / "r.xlsx")[0].build_body() == {"messages": [QUESTION], **fields}


def read_record(directory, **fields):
    (directory / "r.jsonl").write_text(json.dumps(fields))
    return read_requests(directory / "r.jsonl", 8)[0]


@pytest.mark.parametrize(
    ("fields", "expected_name"),
    [
        ({"context": "Bob did."}, "context"),
        ({"options": {"A": "Bob", "B": "Eve"}}, "options"),
        ({"choices": ["Bob", "Eve"]}, "choices"),
        ({"A": "Bob", "B": "Eve"}, "A"),
    ],
)
def test_unsent_part_of_a_question_is_reported(tmp_path, caplog, fields, expected_name):
    read_record(tmp_path, question="Who? Bob did. Eve did not.", **fields)
    assert not caplog.text
    read_record(tmp_path, question="Who?", **fields)
    assert f"the text in {expected_name!r} is not sent" in caplog.text


def test_context_follows_its_instruction(tmp_path):
    assert read_record(tmp_path, instruction="Sum up.", context="Text").messages[0]["content"] == "Sum up.\nText"


@pytest.mark.parametrize(("key", "limit_key"), [("sampling_params", "max_new_tokens"), ("options", "num_predict")])
def test_nested_settings_are_sent(tmp_path, key, limit_key):
    request = read_record(tmp_path, messages=[QUESTION], **{key: {"temperature": 0.7, limit_key: 5, "messages": []}})
    assert request.build_body() == {"messages": [QUESTION], "max_tokens": 5, "temperature": 0.7}


def test_roles_get_their_standard_names(tmp_path):
    messages = [QUESTION | {"role": "Human"}, {"role": "gpt", "content": "Hi"}]
    assert read_record(tmp_path, messages=messages).messages == [QUESTION]


def test_logged_response_is_not_a_list_of_choices(tmp_path):
    assert read_record(tmp_path, messages=[QUESTION], choices=[{"message": {"content": "Hi"}}]).choices is None


@pytest.mark.parametrize(("answer", "output"), [(True, "True."), ("9 * 2 = <<9*2=18>>18\n#### 18", "She earns $18.")])
def test_data_set_answer_is_scored_without_a_scorer(tmp_path, answer, output):
    assert read_record(tmp_path, prompt="Hello", answer=answer).score_output(output) == 1


def test_workbook_date_is_an_answer_without_a_time(tmp_path):
    pd.DataFrame([{"prompt": "When?", "answer": pd.Timestamp("2020-03-04")}]).to_excel(tmp_path / "r.xlsx", index=False)
    assert read_requests(tmp_path / "r.xlsx", 8)[0].answer == "2020-03-04"
