import pytest

from rrlab.storage.hashing import hash_value
from rrlab.workloads.synthetic import FAMILIES, generate_requests

LOOKUP_TASKS = ("lookup", "long_lookup", "long_context", "shared_prefix")
UNSCORED_TASKS = ("chat", "summary")


@pytest.fixture(scope="module")
def requests():
    return generate_requests(3000, seed=3)


def get_prompt_text(request):
    return request.messages[0]["content"]


def test_longer_workload_starts_with_shorter_workload(requests):
    assert requests[:200] == generate_requests(200, seed=3)


def test_workload_depends_on_seed(requests):
    assert requests[:200] != generate_requests(200, seed=4)


def test_requests_of_seed_are_stable(requests):
    """Stored traces and journals refer to these requests by ID."""
    assert hash_value([request.model_dump() for request in requests]) == "9fad40a10516fc2f"


def test_prompts_are_distinct(requests):
    assert len(set(map(get_prompt_text, requests))) == len(requests)


def test_small_workload_covers_every_family(requests):
    assert {request.task for request in requests[:15]} == set(FAMILIES)


def test_arithmetic_answers_are_correct(requests):
    for request in requests:
        if request.task == "arithmetic":
            left, sign, right = get_prompt_text(request).removeprefix("What is ").rstrip("?").split()
            assert int(request.answer) == int(left) + int(sign + right)


def test_lookup_answer_is_in_sentence_about_subject(requests):
    for request in requests:
        if request.task in LOOKUP_TASKS:
            context, question = get_prompt_text(request).split("\n\n")
            question_words = question.replace("'", " ").split()
            [sentence] = [sentence for sentence in context.split(". ") if sentence.split()[0] in question_words]
            assert request.answer in sentence


def test_reference_answer_gets_full_score(requests):
    for request in requests[:400]:
        expected_score = None if request.task in UNSCORED_TASKS else 1
        assert request.score_output(request.answer or "") == expected_score
