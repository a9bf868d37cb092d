"""Locate the answer in an output: after any inline reasoning, and inside any box."""

import regex

# The delimiters of vLLM's reasoning parsers, which stay in `content` if the server runs without a parser.
_REASONING_START_PATTERN = regex.compile(
    r"\s*(?:<(?:\w+:)?think(?:ing)?>|\[THINK\]|◁think▷|<\|channel>|<\|channel\|>analysis)"
)
_REASONING_END_PATTERN = regex.compile(
    r"</(?:\w+:)?think(?:ing)?>|\[/THINK\]|◁/think▷|<channel\|>|<\|channel\|>final<\|message\|>|assistantfinal"
)
_BOX_START_PATTERN = regex.compile(r"\\(?:boxed|fbox)\s*\{|<answer>|<\|begin_of_box\|>")
_BOX_END_PATTERN = regex.compile(r"</answer>|<\|end_of_box\|>")
_BRACE_PATTERN = regex.compile(r"(?<!\\)[{}]")
_TEXT_COMMAND_PATTERN = regex.compile(r"\\(?:text(?:bf|it|rm)?|math(?:bf|it|rm)|mbox)\s*\{([^{}]*)\}")


def strip_reasoning(output: str) -> str:
    """Return `output` without its leading reasoning blocks. The result is empty if a block is not closed.

    The first block needs no opening delimiter, because many chat templates put that into the prompt.
    """
    answer_start = 0
    while answer_start == 0 or _REASONING_START_PATTERN.match(output, answer_start):
        block_end = _REASONING_END_PATTERN.search(output, answer_start)
        if block_end is None:
            return "" if _REASONING_START_PATTERN.match(output, answer_start) else output
        answer_start = block_end.end()
    return output[answer_start:]


def unwrap_text_commands(text: str) -> str:
    r"""Replace each LaTeX font command in `text`, such as `\text{C}`, with its argument."""
    return _TEXT_COMMAND_PATTERN.sub(r"\1", _TEXT_COMMAND_PATTERN.sub(r"\1", text))


def extract_boxed_text(text: str) -> str | None:
    r"""Return the content of the last `\boxed{}` or `<answer>` element, or None if it is absent, blank or unclosed."""
    box_starts = list(_BOX_START_PATTERN.finditer(text))
    if not box_starts:
        return None
    box_start = box_starts[-1]
    content = text[box_start.end() :]
    is_latex = box_start[0].endswith("{")
    box_end = _find_closing_brace(content) if is_latex else _BOX_END_PATTERN.search(content)
    if box_end is None:
        return None
    return content[: box_end.start()].strip() or None


def _find_closing_brace(text: str) -> regex.Match[str] | None:
    depth = 1
    for brace in _BRACE_PATTERN.finditer(text):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace
    return None
