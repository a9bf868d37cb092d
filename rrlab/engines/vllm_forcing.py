"""Teacher forcing through vLLM's /tokenize and the `prompt_logprobs` of /v1/completions."""

from collections.abc import Mapping
from typing import Any

from rrlab.engines.teacher_forcing import ForcedOutput, JsonPoster, TokenComparison

PROMPT_FIELDS = (
    "model",
    "messages",
    "add_generation_prompt",
    "add_special_tokens",
    "chat_template",
    "chat_template_kwargs",
    "continue_final_message",
)
# The text can encode to fewer tokens than were generated. A larger gap means that tokens are missing from the text.
MAX_MISSING_TOKEN_SHARE = 0.02
MAX_MISSING_TOKENS = 1


async def force_output(post_json: JsonPoster, body: Mapping[str, Any], output: ForcedOutput) -> TokenComparison | None:
    """Implement `Engine.force_output`. The prompt is sent as token ids, so no chat template can alter `output`."""
    if body.get("reasoning_effort"):  # It changes the chat template, and /tokenize does not accept it.
        return None
    prompt_body = {name: body[name] for name in PROMPT_FIELDS if name in body}
    prompt_ids = (await post_json("/tokenize", prompt_body))["tokens"]
    output_body = {"model": body["model"], "prompt": output.text, "add_special_tokens": False}
    output_ids = (await post_json("/tokenize", output_body))["tokens"]
    missing_token_count = output.token_count - int(output.ends_with_eos) - len(output_ids)
    if missing_token_count > MAX_MISSING_TOKENS + MAX_MISSING_TOKEN_SHARE * output.token_count:
        return None

    completion_body = {
        "model": body["model"],
        "prompt": [*prompt_ids, *output_ids],
        "prompt_logprobs": 1,
        "temperature": 0,
        "max_tokens": 1,
    }
    choice = (await post_json("/v1/completions", completion_body))["choices"][0]
    candidates_by_position = choice["prompt_logprobs"][len(prompt_ids) :]
    agreements = [
        _is_top_token(token_id, candidates)
        for token_id, candidates in zip(output_ids, candidates_by_position, strict=True)
    ]
    if output.ends_with_eos:
        agreements.append(choice["finish_reason"] == "stop")
    return TokenComparison(len(agreements), agreements.count(False))


def _is_top_token(token_id: int, candidates: Mapping[str, Mapping[str, float]]) -> bool:
    """Return whether greedy decoding chooses `token_id`. `candidates` holds it and the top token, by id."""
    top_id = min(candidates, key=lambda candidate_id: (-candidates[candidate_id]["logprob"], int(candidate_id)))
    return int(top_id) == token_id
