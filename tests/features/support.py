"""Build small tokenizers, and sample conversations with the content that makes them and chat templates differ."""

import json

from tokenizers import Tokenizer

SPECIAL_TOKENS = {"bos_token": "<bos>", "eos_token": "<eos>"}
# The tokens that the published templates put between turns.
TURN_TOKENS = (
    "<bos>", "<|im_start|>", "<|im_end|>", "<|user|>", "<|assistant|>", "<start_of_turn>", "<end_of_turn>", "<|turn>",
    "<turn|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|start|>", "<|message|>", "<|end|>",
)  # fmt: skip
FRAGMENTS = (
    "a", "b", "The total is", " 1,024.5", " ", "  ", "\n", "\n\n", "\t", "\u00a0", "é", "\u0301", "\u0338", "数学",
    "🙂", "\ud83d", "'s", "def f(x):\n    return x", "<", ">", "<|im_", "<think>plan</think>", "▁",
)  # fmt: skip
TOOL = {"name": "stock", "description": "Count parts", "parameters": {"type": "object", "properties": {}}}
METASPACE = {"type": "Metaspace", "replacement": "▁", "split": False}
REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}
PIPELINES = {
    "prefix space at the start": {"pre_tokenizer": METASPACE | {"prepend_scheme": "first"}},
    "prefix space on every piece": {"pre_tokenizer": METASPACE | {"prepend_scheme": "always"}},
    "prefix space by normalizer": {
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, REPLACE_SPACES]}
    },
    "byte level with NFC": {"normalizer": {"type": "NFC"}, "pre_tokenizer": BYTE_LEVEL},
    "stripping normalizer": {"normalizer": {"type": "Strip", "strip_left": True, "strip_right": True}},
}
TOKEN_FLAGS = ("lstrip", "rstrip", "normalized", "single_word")


def build_tokenizer(pipeline, flags_by_token):
    """Build a small BPE tokenizer with byte fallback, whose merges span spaces and newlines."""
    merges = [["▁", "a"], ["a", "b"], ["\n", "\n"], ["▁", "▁"], ["\n", "<"], [">", "\n"], ["Ġ", "a"], [" ", " "]]
    characters = map(chr, [10, *range(32, 0x144), ord("▁")])
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *characters, *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys([*pieces, *flags_by_token]))}
    added_tokens = [
        {"id": vocabulary[content], "content": content, "special": True, **{f: f in flags for f in TOKEN_FLAGS}}
        for content, flags in flags_by_token.items()
    ]
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": True}
    document = {"version": "1.0", "added_tokens": added_tokens, "model": model, **pipeline}
    return Tokenizer.from_str(json.dumps(document)).compile()


def list_token_ids(tokenizer, text):
    return tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False).ids


def sample_text(rng):
    """Return a short text, which may be empty or quote a special token."""
    return "".join(rng.choices([*FRAGMENTS * 4, *TURN_TOKENS], k=rng.randrange(8)))


def sample_conversation(rng):
    """Yield the request body of each turn of a conversation, with reasoning, content parts and tool calls."""
    fields = {"tools": [{"type": "function", "function": TOOL}]} if rng.random() < 0.3 else {}
    messages = [{"role": rng.choice(["system", "developer"]), "content": sample_text(rng)}] * rng.randrange(2)
    for _ in range(rng.randint(2, 4)):
        text = sample_text(rng)
        messages.append({"role": "user", "content": rng.choice([text, text, [{"type": "text", "text": text}] * 2])})
        yield {"messages": messages.copy(), **fields}
        if fields and rng.random() < 0.5:
            call = {"id": "c", "type": "function", "function": {"name": "stock", "arguments": '{"sku": "bolt"}'}}
            messages.append({"role": "assistant", "content": None, "reasoning_content": "plan", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": "c", "content": sample_text(rng)})
            yield {"messages": messages.copy(), **fields}
        reasoning = {"reasoning_content": sample_text(rng)} if rng.random() < 0.3 else {}
        messages.append({"role": "assistant", "content": sample_text(rng), **reasoning})
        if rng.random() < 0.2:
            yield {"messages": messages.copy(), "continue_final_message": True, **fields}
