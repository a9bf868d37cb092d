"""Time `route_request`, from an OpenAI body to a mode, in loaded and exported routers."""

import json
import random
import runpy
import shutil
from itertools import product
from pathlib import Path
from time import perf_counter, process_time

import numpy as np

import rrlab
from benchmarks.common import get_reference_file, print_header, print_row
from benchmarks.texts import TOKENIZER, sample_messages
from rrlab.features.tokenizer import find_tokenizer

ROUND_COUNT = 15
BODY_COUNT = 2000
CONVERSATION_COUNT = 500
TURN_WORD_COUNTS = ([10, 10], [100, 20])  # the previous answer and the user's reply, both new to the router
HISTORY_WORD_COUNTS = {"one message": [2000], "21 messages": [95] * 20 + [100]}


def create_request_routes(table, directory, tokenizer=None):
    """Return the `route_request` of the rule table `table`, a dict, as loaded and as exported to `directory`."""
    router = rrlab.load(table, tokenizer=tokenizer)
    modes = {mode: {"url": "http://127.0.0.1:1/v1"} for mode in router.modes}
    experiment = {"model": "m", "baseline": router.default, "tokenizer": tokenizer, "modes": modes}
    rrlab.export_router(table, to="python", out=directory / "router.py", experiment=experiment)
    return {"loaded": router.route_request, "exported": runpy.run_path(directory / "router.py")["route_request"]}


def convert_to_characters(table):
    """Return the rules of `table` with prompt lengths in characters, at four a token, and without prefix rules."""
    rules = []
    for rule in table.to_dict()["rules"]:
        conditions = dict(rule["when"])
        if "prompt_tokens" in conditions:
            conditions["prompt_chars"] = {key: 4 * bound for key, bound in conditions.pop("prompt_tokens").items()}
        prefix_range = conditions.pop("prefix_tokens", {})
        if not prefix_range.get("min"):
            rules.append({"when": conditions, "mode": rule["mode"]})
    return {"default": table.default, "rules": rules}


def measure_request_us(route_request, requests):
    start_s = process_time()
    for body, task, concurrency, memory_pressure in requests:
        route_request(body, task=task, concurrency=concurrency, memory_pressure=memory_pressure)
    return (process_time() - start_s) / len(requests) * 1e6


def report_bodies(table, rows, measure_empty_call_us, directory):
    """Print the time from a body to a mode without token or prefix features, for the feature tuples `rows`."""
    tables = {
        "the trained table": convert_to_characters(table),
        "every request measured": {
            "default": "a",
            "rules": [
                {"when": {"prompt_chars": {"min": 2000}, "max_tokens": {"max": 256}}, "mode": "b"},
                {"when": {"prompt_chars": {"max": 500}}, "mode": "c"},
            ],
        },
    }
    rng = random.Random(0)
    print_header("route_request, in characters", "Messages", "Loaded, µs", "Empty calls", "Exported, µs", "Empty calls")
    for table_index, (name, rules) in enumerate(tables.items()):
        routes = create_request_routes(rules, directory / f"characters-{table_index}")
        for message_count in (1, 3, 21):
            requests = []
            for task, prompt_tokens, max_tokens, _, concurrency, memory_pressure in rows[:BODY_COUNT]:
                messages = sample_messages([1 + prompt_tokens * 3 // 4 // message_count] * message_count, rng)
                body = {"model": "m", "messages": messages, "max_tokens": max_tokens}
                requests.append((body, task, concurrency, memory_pressure))
            rounds_us = np.array(
                [
                    [measure_empty_call_us(), *(measure_request_us(route, requests) for route in routes.values())]
                    for _ in range(ROUND_COUNT)
                ]
            )
            cells = []
            for times_us in rounds_us.T[1:]:
                cells += [f"{np.median(times_us):.2f}", f"{np.median(times_us / rounds_us[:, 0]):.1f}"]
            print_row(name, message_count, *cells)


def time_messages_us(route_request, messages):
    body = json.loads(json.dumps({"messages": messages}))  # new strings with no cached hash, as in a server
    start_s = perf_counter()
    route_request(body)
    return (perf_counter() - start_s) * 1e6


def measure_turns_us(route_request, history_word_counts, turn_word_counts, rng):
    """Return the median times of a new history, of that history with a next turn, and of a turn's text alone."""
    times_us = []
    for _ in range(CONVERSATION_COUNT):
        messages = sample_messages(history_word_counts + turn_word_counts, rng)
        chats = [messages[: len(history_word_counts)], messages, sample_messages([sum(turn_word_counts)], rng)]
        times_us.append([time_messages_us(route_request, chat) for chat in chats])
    return np.median(times_us, axis=0)


def prepare_tokenizers(directory):
    """Return SmolLM2's tokenizer by chat template: its own, which is append-only, and Qwen3's, which is not."""
    template_path = get_reference_file("models/Qwen-Qwen3-0.6B.jinja")
    if template_path is None:
        return {"SmolLM2": TOKENIZER}
    tokenizer_directory = directory / "qwen3-tokenizer"
    tokenizer_directory.mkdir()
    shutil.copyfile(find_tokenizer(TOKENIZER, Path()).vocabulary_path, tokenizer_directory / "tokenizer.json")
    config = {"chat_template": template_path.read_text()}
    (tokenizer_directory / "tokenizer_config.json").write_text(json.dumps(config))
    return {"SmolLM2": TOKENIZER, "Qwen3": str(tokenizer_directory)}


def report_conversations(directory):
    """Print the time of a conversation's next turn, against that of its new text as a request of its own."""
    rng = random.Random(0)
    column_names = ["2,000 words in", "New words", "History, µs", "Next turn, µs", "Its text alone, µs", "Ratio"]
    print_header("Template", "Reads", "Router", *column_names)
    for (tokenizer_name, tokenizer), feature in product(
        prepare_tokenizers(directory).items(), ("prompt_tokens", "prefix_tokens")
    ):
        table = {"default": "a", "rules": [{"when": {feature: {"min": 600}}, "mode": "b"}]}
        routes = create_request_routes(table, directory / tokenizer_name / feature, tokenizer)
        for router_name, history_name, turn_word_counts in product(routes, HISTORY_WORD_COUNTS, TURN_WORD_COUNTS):
            times_us = measure_turns_us(routes[router_name], HISTORY_WORD_COUNTS[history_name], turn_word_counts, rng)
            cells = [f"{time_us:.0f}" for time_us in times_us]
            ratio = f"{times_us[1] / times_us[2]:.1f}x"
            print_row(tokenizer_name, feature, router_name, history_name, sum(turn_word_counts), *cells, ratio)
