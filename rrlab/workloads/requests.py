"""Define a workload request: the body that is sent, and how its output is scored."""

from collections.abc import Callable
from numbers import Real
from typing import Any, Self

import numpy as np
from pydantic import ConfigDict, Field, PrivateAttr, field_validator, model_validator

from rrlab.config.base import Settings
from rrlab.errors import InputError, format_names
from rrlab.features.extraction import JsonObject, get_message_text
from rrlab.workloads.answer_text import strip_reasoning
from rrlab.workloads.generation_fields import PASSED_THROUGH
from rrlab.workloads.option_letters import count_lettered_options
from rrlab.workloads.quantities import extract_final_quantity
from rrlab.workloads.scorers import DEFAULT_SCORER, SCORERS, score_first_choice

type CustomScorer = Callable[[str, str], Any]

BINARY_ANSWERS = ("yes", "no", "true", "false")


class Request(Settings):
    """A chat request with its labels and reference answer. Of its extra fields, those in `PASSED_THROUGH` are sent."""

    model_config = ConfigDict(extra="allow", str_strip_whitespace=True)

    request_id: str = Field(min_length=1)
    messages: list[JsonObject] = Field(min_length=1)
    max_tokens: int = Field(ge=1)
    task: str | None = None
    group: str | None = None
    answer: str | None = None
    scorer: str = DEFAULT_SCORER
    choices: list[str] | None = None
    # Private, so that a line in a workload file cannot name code to run.
    _custom_scorer: CustomScorer | None = PrivateAttr(None)
    _source_group: str | None = PrivateAttr(None)

    @field_validator("task", "group", "answer")
    @classmethod
    def _convert_blank_to_none(cls, value: str | None) -> str | None:
        return value or None

    @field_validator("answer", mode="before")
    @classmethod
    def _convert_boolean_to_text(cls, answer: object) -> object:
        return str(answer).lower() if isinstance(answer, bool) else answer

    @field_validator("scorer")
    @classmethod
    def _convert_to_lowercase(cls, scorer: str) -> str:
        return scorer.lower()

    @model_validator(mode="after")
    def _validate_messages(self) -> Self:
        for message in self.messages:
            content = message.get("content") or ""
            is_part_list = isinstance(content, list) and all(isinstance(part, dict) for part in content)
            if "role" not in message or not (isinstance(content, str) or is_part_list):
                raise ValueError("each message needs a `role`, and a `content` that is text or a list of parts")
        return self

    @model_validator(mode="after")
    def _validate_scoring(self) -> Self:
        if self.scorer not in SCORERS:
            raise ValueError(f"unknown scorer {self.scorer!r}; choose from {format_names(SCORERS)}")
        if self.answer is None:
            return self
        if self.choices and self.answer not in self.choices:
            raise ValueError(f"answer {self.answer!r} is not among the choices {format_names(self.choices)}")
        if self.scorer == "letter" and not (len(self.answer) == 1 and self.answer.isalpha()):
            raise ValueError(f"answer {self.answer!r} must be one letter when scorer is 'letter'")
        if self.scorer == "numeric" and extract_final_quantity(self.answer) is None:
            raise ValueError(f"answer {self.answer!r} must contain a number when scorer is 'numeric'")
        return self

    @property
    def source_group(self) -> str:
        """The group before any `merge_into_group`, or else the request ID. It does not depend on other sources."""
        return self._source_group or self.group or self.request_id

    def merge_into_group(self, group: str) -> Self:
        """Return a copy that belongs to `group`."""
        merged_request = self.model_copy(update={"group": group})
        merged_request._source_group = self.source_group
        return merged_request

    def set_custom_scorer(self, scorer: CustomScorer) -> None:
        """Score with `scorer(output, answer)`, which takes precedence over the fields `scorer` and `choices`."""
        self._custom_scorer = scorer

    def build_body(self) -> JsonObject:
        """Return the fields to send. Decoding is greedy by default, so that the modes' outputs are comparable."""
        extra_fields = {key: value for key, value in (self.model_extra or {}).items() if key in PASSED_THROUGH}
        return {"messages": self.messages, "max_tokens": self.max_tokens, "temperature": 0, **extra_fields}

    def compute_chance_score(self) -> float | None:
        """Return the expected score of a uniform guess, or None unless the answer is one of a known set of choices."""
        if self.answer is None or self._custom_scorer:
            return None
        choice_count = 0
        if self.choices:
            choice_count = len(set(self.choices))
        elif self.scorer == "letter":
            choice_count = count_lettered_options(get_message_text(self.messages[-1]))
        elif self.answer.casefold() in BINARY_ANSWERS:
            choice_count = 2
        return 1 / choice_count if choice_count > 1 else None

    def score_output(self, output: str) -> float | None:
        """Return the score of `output` from 0 to 1, or None if the request has no `answer`.

        Only a custom scorer receives inline reasoning.

        Raises:
            InputError: If a custom scorer raises, or returns anything but a number from 0 to 1.
        """
        if self.answer is None:
            return None
        if self._custom_scorer:
            return _call_custom_scorer(self._custom_scorer, output, self.answer, self.request_id)
        answer_text = strip_reasoning(output)
        if self.choices:
            return score_first_choice(answer_text, self.answer, self.choices)
        return SCORERS[self.scorer](answer_text, self.answer)


def _call_custom_scorer(scorer: CustomScorer, output: str, answer: str, request_id: str) -> float:
    try:
        score = scorer(output, answer)
    except Exception as error:  # the user's code may raise anything
        raise InputError(
            f"workload.scorer: raised {error!r} on request {request_id!r}; "
            "the outputs are kept, so fix the scorer and run again"
        ) from error
    if not isinstance(score, Real | np.bool_) or not 0 <= float(score) <= 1:
        raise InputError(f"workload.scorer: returned {score!r} for request {request_id!r}, expected 0 to 1")
    return float(score)


def add_cache_buster(body: JsonObject, marker: str) -> JsonObject:
    """Return `body` with `marker` prepended to its first message.

    The request then shares a cached prefix only with requests that have the same marker.
    """
    first_message, *later_messages = body["messages"]
    content = first_message.get("content") or ""
    if isinstance(content, str):
        marked_content: str | list[JsonObject] = f"{marker} {content}"
    else:
        marked_content = [{"type": "text", "text": f"{marker} "}, *content]
    return body | {"messages": [first_message | {"content": marked_content}, *later_messages]}
