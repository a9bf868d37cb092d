"""Define what a successful generation produced."""

from dataclasses import dataclass
from functools import cached_property

from rrlab.workloads.answer_text import strip_reasoning


@dataclass(frozen=True)
class ToolCall:
    """A call of the tool `name`. `arguments` is the generated text, which should be a JSON object."""

    name: str
    arguments: str


@dataclass(frozen=True)
class Output:
    """The result of one successful generation.

    Attributes:
        text: The content, including any inline reasoning and the names and arguments of any tool calls.
        token_count: The generated tokens according to the server's `usage`, including reasoning.
        finish_reason: Why the generation ended, or None if that was not recorded.
        reasoning: The reasoning that was streamed in a separate field.
        tool_calls: The tool calls, if they were recorded separately.
    """

    text: str
    token_count: float | None = None
    finish_reason: str | None = None
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    @cached_property
    def answer_text(self) -> str:
        """The content after any inline reasoning."""
        return strip_reasoning(self.text)

    @property
    def is_empty(self) -> bool:
        """Whether the answer is blank, regardless of any reasoning."""
        return not self.answer_text.strip()

    @property
    def is_cut_off(self) -> bool:
        """Whether the generation reached `max_tokens`."""
        return self.finish_reason == "length"

    @property
    def generated_text(self) -> str:
        """The reasoning and the answer, in the order of generation."""
        return self.reasoning + self.text
