import ast
import random
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import pytest

import rrlab
from rrlab.features.extraction import RECENT_REQUEST_COUNT, LengthMeter
from rrlab.features.names import TEXT_LENGTHS
from rrlab.features.tokenizer import load_tokenizer
from tests.support import write_word_tokenizer

CHAT_TEMPLATE = "{% for message in messages %}{{ message.role }} {{ message.content }} {% endfor %}assistant"


def make_table(feature, *values):
    """Make a table whose mode is the value of `feature`, if that is one of `values`."""
    return {"default": "other", "rules": [{"when": {feature: [value]}, "mode": str(value)} for value in values]}


def make_chat(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


@pytest.fixture(params=["loaded", "exported"])
def create_route_request(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def create(table, chat_template=None, tokenizer=None):
        tokenizer = write_word_tokenizer(tmp_path, chat_template) if chat_template else tokenizer
        if request.param == "loaded":
            return rrlab.load(table, tokenizer=tokenizer).route_request
        modes = {mode: {"url": "http://127.0.0.1:1/v1"} for mode in rrlab.load(table).modes}
        experiment = {"model": "m", "baseline": "other", "tokenizer": tokenizer, "modes": modes}
        rrlab.export_router(table, to="python", out="export/router.py", experiment=experiment)
        return runpy.run_path("export/router.py")["route_request"]

    return create


@pytest.mark.parametrize(
    "body",
    [
        make_chat("12345"),
        make_chat([{"type": "text", "text": "12345"}, {"type": "image_url", "image_url": {"url": "data:,"}}]),
        {"prompt": "12345"},
        {"instructions": "12", "input": "345"},
        {"instructions": "12345", "previous_response_id": "r"},
    ],
)
def test_prompt_length_is_measured_in_every_api(create_route_request, body):
    assert create_route_request(make_table("prompt_chars", 5))(body) == "5"


@pytest.mark.parametrize(
    "body",
    [make_chat("x", max_tokens=7), make_chat("x", max_completion_tokens=7), {"input": "x", "max_output_tokens": 7}],
)
def test_output_limit_is_read_in_every_api(create_route_request, body):
    assert create_route_request(make_table("max_tokens", 7))(body) == "7"


def test_task_and_other_features_are_passed_on(create_route_request):
    table = {"default": "other", "rules": [{"when": {"task": ["chat"], "concurrency": {"min": 4}}, "mode": "batch"}]}
    route_request = create_route_request(table)
    assert route_request(make_chat("x"), task="chat", concurrency=4) == "batch"
    assert route_request(make_chat("x"), task="chat") == "other"


def test_prefix_is_measured_against_recent_requests(create_route_request):
    route_request = create_route_request(make_table("prefix_chars", 0, 3))
    assert [route_request(make_chat(text)) for text in ("abcd", "abcx")] == ["0", "3"]
    for _ in range(RECENT_REQUEST_COUNT):
        route_request(make_chat("z"))
    assert route_request(make_chat("abcy")) == "0"


def test_tokens_are_counted_with_the_chat_template(create_route_request):
    route_request = create_route_request(make_table("prompt_tokens", 5), CHAT_TEMPLATE)
    assert route_request(make_chat("one two three")) == "5"


def test_request_that_the_template_rejects_has_no_token_count(create_route_request):
    route_request = create_route_request(make_table("prompt_tokens", 5), "{{ raise_exception('no') }}")
    assert route_request(make_chat("one two three")) == "other"


def test_token_count_needs_a_tokenizer_or_a_keyword(create_route_request):
    route_request = create_route_request(make_table("prompt_tokens", 5))
    assert route_request(make_chat("x"), prompt_tokens=5) == "5"
    with pytest.raises(ValueError, match=r"reads 'prompt_tokens'.*tokenizer"):
        route_request(make_chat("x"))


@pytest.mark.parametrize("body", ['{"prompt": "x"}', [{"role": "user"}], {"messages": "x"}, {"messages": ["x"]}])
def test_body_of_the_wrong_type_is_refused(create_route_request, body):
    with pytest.raises(ValueError, match="route_request: body"):
        create_route_request(make_table("prompt_chars", 5))(body)


def test_body_is_not_modified(create_route_request):
    body = make_chat("x", max_tokens=7)
    create_route_request(make_table("prefix_chars", 0))(body, task="chat")
    assert body == make_chat("x", max_tokens=7)


def test_threads_do_not_corrupt_the_recent_prompts():
    route_request = rrlab.load(make_table("prefix_chars", 0, 3)).route_request
    switch_interval_s = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as executor:
            list(executor.map(route_request, (make_chat(str(index * 7919 % 2000)) for index in range(2000))))
    finally:
        sys.setswitchinterval(switch_interval_s)
    assert [route_request(make_chat(text)) for text in ("abcd", "abcx")] == ["0", "3"]


def test_export_is_valid_python_3_10_and_runs_without_packages(tmp_path):
    [path] = rrlab.export_router(make_table("prefix_chars", 0), to="python", out=tmp_path / "router.py").paths
    nodes = ast.walk(ast.parse(path.read_text(), feature_version=(3, 10)))
    assert not [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    script = "import router; print(router.route_request({'input': [{'role': 'user', 'content': 'x'}]}))"
    assert subprocess.check_output([sys.executable, "-S", "-c", script], cwd=tmp_path, text=True) == "0\n"


def test_prompt_is_tokenized_only_if_a_rule_needs_its_length():
    rules = [
        {"when": {"task": ["chat"]}, "mode": "chat"},
        {"when": {"prompt_tokens": {"min": 2}, "max_tokens": {"max": 8}}, "mode": "long"},
    ]
    encoded_prompts = []

    def encode_prompt(prompt, body):
        encoded_prompts.append(prompt)
        return prompt

    router = rrlab.load({"default": "other", "rules": rules}).copy_with_tokenizer(encode_prompt)
    assert router.route_request({"prompt": "first", "max_tokens": 8}, task="chat") == "chat"
    assert router.route_request({"prompt": "second", "max_tokens": 9}) == "other"
    assert router.route_request({"prompt": "third", "max_tokens": 8}) == "long"
    assert encoded_prompts == ["third"]


def test_missing_tokenizer_is_reported_whichever_rule_matches(create_route_request):
    table = make_table("prompt_tokens", 5)
    table["rules"].insert(0, {"when": {"task": ["chat"]}, "mode": "chat"})
    with pytest.raises(ValueError, match="tokenizer"):
        create_route_request(table)(make_chat("x"), task="chat")


@pytest.mark.parametrize("length_count", [1, 2, 3])
def test_decision_equals_that_on_all_features(create_route_request, tmp_path, length_count):
    rng = random.Random(length_count)
    tokenizer = write_word_tokenizer(tmp_path, CHAT_TEMPLATE)
    numeric_names = ["max_tokens", "concurrency", "memory_pressure"]
    for length_names in combinations(TEXT_LENGTHS, length_count):
        rules = [{"when": {"task": ["a"]}, "mode": "early"}]
        for name in [*numeric_names, *length_names]:
            when = {rng.choice(numeric_names): {"min": rng.randrange(5)}, name: {"min": 3, "max": rng.randint(3, 6)}}
            rules.insert(rng.randrange(len(rules) + 1), {"when": when, "mode": name})
        table = {"default": "other", "rules": rules}
        route_request = create_route_request(table, tokenizer=tokenizer)
        route = rrlab.load(table).route
        meters = [LengthMeter(), LengthMeter(load_tokenizer(tokenizer, tmp_path))]
        for _ in range(100):
            body = make_chat("".join(rng.choices("abc .", k=rng.randrange(12))), max_tokens=rng.randint(1, 12))
            features = {
                "task": rng.choice("ab"),
                "concurrency": rng.randrange(12),
                "memory_pressure": rng.randrange(12),
            }
            lengths = meters[0].measure_prompt(body["messages"]) | meters[1].measure_prompt(body["messages"])
            assert route_request(body, **features) == route(max_tokens=body["max_tokens"], **features, **lengths)


def test_partial_count_gives_the_decision_of_the_total(create_route_request):
    rng = random.Random(0)
    for _ in range(5):
        rules = []
        for mode in "abcde":
            low = rng.randrange(20) / 2
            length = rng.choice([{"min": low}, {"max": low}, {"min": low, "max": low + 3}, [int(low), 11]])
            rules.append({"when": {"concurrency": {"min": rng.randrange(4)}, "prompt_chars": length}, "mode": mode})
        table = {"default": "other", "rules": rules}
        route_request = create_route_request(table)
        route = rrlab.load(table).route
        for _ in range(200):
            texts = ["x" * rng.randrange(4) for _ in range(rng.randint(1, 8))]
            messages = [{"role": "user", "content": rng.choice([text, [{"text": text}]])} for text in texts]
            concurrency = rng.choice([None, *range(4)])
            expected_mode = route(concurrency=concurrency, prompt_chars=len("".join(texts)))
            assert route_request({"messages": messages}, concurrency=concurrency) == expected_mode


def test_messages_after_the_threshold_are_not_read(create_route_request):
    table = {"default": "other", "rules": [{"when": {"prompt_chars": {"min": 3}}, "mode": "long"}]}
    assert create_route_request(table)({"messages": [{"content": "1234"}, None]}) == "long"
