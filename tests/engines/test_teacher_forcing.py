import asyncio

import pytest

from rrlab.engines.client import open_session
from rrlab.engines.registry import get_engine
from rrlab.engines.server import run_server
from rrlab.engines.teacher_forcing import ForcedOutput, TokenComparison, is_forceable
from tests.engines.support import MODEL, SMALL_VLLM_ARGS, create_experiment


def build_body(prompt, max_tokens=24):
    return {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens, "temperature": 0}


def force_two_tokens(output):
    """Force the tokens 7 and 8 on a model whose top tokens are 7 and 9, and which then does not stop."""

    async def post_json(path, body):
        if path == "/tokenize":
            return {"tokens": [1, 2] if "messages" in body else [7, 8]}
        logprobs = [None, {"2": {"logprob": -5}, "3": {"logprob": -1}}]
        logprobs += [{"7": {"logprob": -1}}, {"8": {"logprob": -2}, "9": {"logprob": -1}}]
        return {"choices": [{"prompt_logprobs": logprobs, "finish_reason": "length"}]}

    return asyncio.run(get_engine("vllm").force_output(post_json, {"model": "m", **build_body("q")}, output))


def test_only_output_positions_are_compared():
    assert force_two_tokens(ForcedOutput("ab", 2, ends_with_eos=False)) == TokenComparison(2, 1)


def test_missing_end_of_sequence_is_a_disagreement():
    assert force_two_tokens(ForcedOutput("ab", 3, ends_with_eos=True)) == TokenComparison(3, 2)


def test_output_with_hidden_reasoning_is_not_forced():
    assert force_two_tokens(ForcedOutput("ab", 40, ends_with_eos=True)) is None


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tools": [], "repetition_penalty": 1.0, "frequency_penalty": 0, "response_format": {"type": "text"}}, True),
        ({"tools": [{"type": "function"}]}, False),
        ({"response_format": {"type": "json_object"}}, False),
        ({"repetition_penalty": 1.1}, False),
        ({"presence_penalty": 0.5}, False),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, False),
    ],
)
def test_constrained_request_is_not_forceable(fields, expected):
    assert is_forceable(build_body("q") | fields) == expected


@pytest.mark.parametrize("args", [["--kv-cache-dtype", "fp8"], ["-sc.rejection_sample_method=fly"]])
def test_loss_outside_prefill_disables_forcing(args):
    assert not get_engine("vllm").supports_teacher_forcing(args)


def test_real_vllm_agrees_only_with_its_own_output(vllm, tmp_path):
    experiment = create_experiment(tmp_path, {"a": {"engine": "vllm", "args": SMALL_VLLM_ARGS}}, model=MODEL)
    bodies = [build_body("What is the capital of France?"), build_body("Describe the ocean in detail.")]

    async def force_outputs():
        async with open_session() as session, run_server(experiment, "a", session, tmp_path) as server:
            results = [await server.generate_completion(body) for body in bodies]
            comparisons = [
                await server.compare_forced_output(body, result.output, result.output_tokens, result.finish_reason)
                for body in bodies
                for result in results
            ]
            return results, comparisons

    results, comparisons = asyncio.run(force_outputs())
    assert [result.finish_reason for result in results] == ["stop", "length"]
    assert comparisons[::3] == [TokenComparison(result.output_tokens, 0) for result in results]
    assert all(comparison.disagreeing_tokens > 0 for comparison in comparisons[1:3])
