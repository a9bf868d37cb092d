import pytest

from rrlab import InputError
from rrlab.workloads.requests import Request, add_cache_buster

MESSAGES = [{"role": "user", "content": " hi\n"}]


def test_body_has_unmodified_prompt_and_no_labels():
    request = Request(request_id=1, messages=MESSAGES, max_tokens=4, answer="x", top_p=0.5, source="log")
    assert request.build_body() == {"messages": MESSAGES, "max_tokens": 4, "temperature": 0, "top_p": 0.5}


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        (lambda output, answer: 2, "returned 2 for request '1'"),
        (lambda output, answer: 1 / 0, "raised ZeroDivisionError.* on request '1'"),
    ],
)
def test_custom_scorer_failure_names_request(scorer, message):
    request = Request(request_id=1, messages=MESSAGES, max_tokens=4, answer="x")
    request.set_custom_scorer(scorer)
    with pytest.raises(InputError, match=message):
        request.score_output("x")


@pytest.mark.parametrize(
    ("content", "expected_content"),
    [("hi", "7 hi"), ([{"type": "image_url"}], [{"type": "text", "text": "7 "}, {"type": "image_url"}])],
)
def test_cache_buster_is_prepended_to_first_message(content, expected_content):
    body = {"messages": [{"role": "system", "content": content}, *MESSAGES]}
    assert add_cache_buster(body, "7") == {"messages": [{"role": "system", "content": expected_content}, *MESSAGES]}


@pytest.mark.parametrize(
    ("prompt", "fields", "expected_score"),
    [
        ("Which?\nA. x\nB. y\nC. z\nD. w", {"answer": "B", "scorer": "letter"}, 0.25),
        ("Did J. Smith pick (A) x or (B) y?", {"answer": "B", "scorer": "letter"}, 0.5),
        ("Is it?", {"answer": "Yes"}, 0.5),
        ("What is 2 + 2?", {"answer": "4"}, None),
    ],
)
def test_chance_score_is_one_over_choice_count(prompt, fields, expected_score):
    request = Request(request_id="r", messages=[{"role": "user", "content": prompt}], max_tokens=1, **fields)
    assert request.compute_chance_score() == expected_score
