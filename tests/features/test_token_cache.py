"""Cached token counts equal those of tokenizing the whole prompt."""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from rrlab.features.chat_template import ChatTemplate, ChatTemplateError
from rrlab.features.token_cache import TokenCache, list_separators
from rrlab.features.token_encoder import make_token_encoder
from rrlab.features.tokenizer import find_tokenizer, read_vocabulary
from tests.engines.support import MODEL
from tests.features.support import (
    FRAGMENTS,
    PIPELINES,
    SPECIAL_TOKENS,
    TOKEN_FLAGS,
    TURN_TOKENS,
    build_tokenizer,
    list_token_ids,
    sample_conversation,
)


class RecordingTokenizer:
    def __init__(self, tokenizer):
        self._tokenizer = tokenizer
        self.added_tokens = tokenizer.added_tokens
        self.texts = []

    def encode(self, text, add_special_tokens):
        self.texts.append(text)
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)


@cache
def load_smollm2():
    files = find_tokenizer(MODEL, Path())
    return read_vocabulary(files.vocabulary_path), files.chat_template


def check_conversations(tokenizer, template_source, rng, conversation_count):
    """Compare every turn of random conversations with whole-prompt tokenization, and return the number compared."""
    encode_prompt = make_token_encoder(tokenizer, template_source, SPECIAL_TOKENS)
    template = ChatTemplate(template_source, SPECIAL_TOKENS)
    compared_count = 0
    for _ in range(conversation_count):
        for body in sample_conversation(rng):
            try:
                text = template.render_chat(body["messages"], body)
            except ChatTemplateError:
                continue
            assert list(map(ord, encode_prompt(body["messages"], body))) == list_token_ids(tokenizer, text)
            compared_count += 1
    return compared_count


def test_counts_are_exact_for_smollm2():
    assert check_conversations(*load_smollm2(), random.Random(0), 100) > 100


def test_counts_are_exact_on_published_templates(reference_directory):
    rng = random.Random(1)
    paths = sorted((reference_directory / "models").glob("*.jinja"))
    assert len(paths) == 7
    for path in paths:
        pipeline = rng.choice(list(PIPELINES.values()))
        flags_by_token = {token: rng.choice([(), ("rstrip",)]) for token in TURN_TOKENS}
        tokenizer = build_tokenizer(pipeline, flags_by_token)
        assert check_conversations(tokenizer, path.read_text(), rng, 25) > 10, path.name


@pytest.mark.parametrize("pipeline", PIPELINES.values(), ids=PIPELINES)
def test_ids_are_exact_for_any_added_tokens(pipeline):
    rng = random.Random(2)
    contents = ["<s>", "<e>", "<s>a", "a<", "s>", "><", "<<", " <b>", "\n", "aa", "ab"]
    split_count = 0
    for _ in range(60):
        flags_by_token = {
            content: [
                flag for flag, share in zip(TOKEN_FLAGS, (0.3, 0.4, 0.2, 0.05), strict=True) if rng.random() < share
            ]
            for content in rng.sample(contents, 3)
        }
        tokenizer = build_tokenizer(pipeline, flags_by_token)
        separator = rng.choice(list_separators(tokenizer.added_tokens.values(), "".join(contents)) or [None])
        split_count += separator is not None
        token_cache = TokenCache(tokenizer, separator, max_bytes=4000)
        fragments = [*flags_by_token] * 6 + [*contents, *FRAGMENTS, " ", " ", "\n"]
        for _ in range(40):
            text = "".join(rng.choices(fragments, k=rng.randrange(9)))
            actual_ids = list(map(ord, token_cache.tokenize_cached(text)))
            assert actual_ids == list_token_ids(tokenizer, text), (text, flags_by_token)
    assert split_count > 15


def test_prefix_with_the_key_of_another_gets_its_own_ids():
    token_cache = TokenCache(load_smollm2()[0], "<|im_start|>")
    texts = [f"{word}{' and so on' * 20}<|im_start|>end" for word in ("one", "two")]
    assert list(map(token_cache.tokenize_cached, texts)) == list(map(token_cache.tokenize_whole, texts))


def test_separator_id_from_other_text_does_not_shift_a_prefix():
    tokenizer = Tokenizer.from_str(
        json.dumps(
            {
                "version": "1.0",
                "added_tokens": [{"id": 0, "content": "<s>", "special": True, **dict.fromkeys(TOKEN_FLAGS, False)}],
                "pre_tokenizer": {"type": "Whitespace"},
                "model": {"type": "WordLevel", "vocab": {"<s>": 0, "a": 1}, "unk_token": "<s>"},
            }
        )
    ).compile()
    token_cache = TokenCache(tokenizer, "<s>")
    texts = ["a<s>a unknown", "a<s>a"]
    assert list(map(token_cache.tokenize_cached, texts)) == list(map(token_cache.tokenize_whole, texts))


@pytest.mark.parametrize("template_start", ["", "{% set state = namespace() %}"], ids=["append-only", "other"])
def test_next_turn_tokenizes_only_its_new_text(template_start):
    tokenizer, template_source = load_smollm2()
    template_source = template_start + template_source
    recorder = RecordingTokenizer(tokenizer)
    encode_prompt = make_token_encoder(recorder, template_source, {})
    messages = [{"role": "user", "content": "history " * 2000}]
    encode_prompt(messages, None)
    recorder.texts.clear()
    encode_prompt([*messages, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}], None)
    assert len("".join(recorder.texts)) < 100


@pytest.mark.parametrize("repeat_count", [1, 1000])
def test_ids_in_the_surrogate_range_stay_separate(repeat_count):
    model = {"type": "WordLevel", "vocab": {str(index): index for index in range(0x10001)}, "unk_token": "0"}
    document = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    token_cache = TokenCache(Tokenizer.from_str(json.dumps(document)).compile(), None)
    token_ids = [0xFEFF, 0xD800, 0xDC00, 0x10000, 0] * repeat_count
    assert list(map(ord, token_cache.tokenize_whole(" ".join(map(str, token_ids))))) == token_ids


def test_threads_get_exact_ids_within_the_byte_limit():
    tokenizer, _ = load_smollm2()
    max_bytes = 20_000
    token_cache = TokenCache(tokenizer, "<|im_start|>", max_bytes)
    texts = [f"<|im_start|>{index % 7}<|im_start|>" + f"é{index % 300}" * (index % 90) for index in range(1500)]
    texts.append("long " * max_bytes)
    switch_interval_s = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as executor:
            results = list(executor.map(token_cache.tokenize_cached, texts))
    finally:
        sys.setswitchinterval(switch_interval_s)
    assert results == list(map(token_cache.tokenize_whole, texts))
    generations = [token_cache._prefixes._current, token_cache._prefixes._previous]
    entries = [(key, *key, prefix, *prefix) for generation in generations for key, prefix in generation.items()]
    values = {id(value): value for entry in entries for value in entry}
    assert 0 < sum(map(sys.getsizeof, [*generations, *values.values()])) <= max_bytes
