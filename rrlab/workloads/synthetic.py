"""Generate a seeded workload whose answers a program can check.

The task families are RequestRouter's, with varied lengths, and one that copies its input, which favours speculative
decoding. A 135M model answers many of the questions correctly, so quantisation can change its score.

The order of the random draws determines the requests of a seed, and stored traces depend on them.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from rrlab.workloads import vocabulary
from rrlab.workloads.requests import Request
from rrlab.workloads.scorers import DEFAULT_SCORER

_MAX_ATTEMPTS = 10  # to draw a group whose prompts are all new


@dataclass(frozen=True)
class SyntheticPrompt:
    """The content of a request, without its ID, task and group."""

    text: str
    max_tokens: int
    answer: str | None = None
    scorer: str = DEFAULT_SCORER
    choices: Sequence[str] | None = None


@dataclass(frozen=True)
class TaskFamily:
    """A function that generates one group of prompts, and the family's share of all groups."""

    generate_group: Callable[[random.Random], list[SyntheticPrompt]]
    group_share: float


@dataclass(frozen=True)
class Person:
    """The subject of one sentence in a generated text."""

    name: str
    city: str
    job: str
    pet: str


def _sample_people(rng: random.Random, min_count: int, max_count: int) -> list[Person]:
    count = round(min_count * (max_count / min_count) ** rng.random())  # log-uniform, so that most prompts are short
    return [
        Person(name, rng.choice(vocabulary.CITIES), rng.choice(vocabulary.JOBS), rng.choice(vocabulary.PETS))
        for name in rng.sample(vocabulary.NAMES, count)
    ]


def _describe_people(people: list[Person]) -> str:
    return " ".join(
        f"{person.name} lives in {person.city}, works as a {person.job} and has a {person.pet}." for person in people
    )


def _build_lookup_prompt(rng: random.Random, people: list[Person], subject: Person) -> SyntheticPrompt:
    questions = [
        (f"Where does {subject.name} live?", subject.city, vocabulary.CITIES),
        (f"What is {subject.name}'s job?", subject.job, vocabulary.JOBS),
        (f"What pet does {subject.name} have?", subject.pet, vocabulary.PETS),
    ]
    question, answer, choices = rng.choice(questions)
    max_tokens = rng.choice([10, 12])
    return SyntheticPrompt(f"{_describe_people(people)}\n\n{question}", max_tokens, answer, choices=choices)


def _generate_lookup(rng: random.Random, min_people: int, max_people: int) -> list[SyntheticPrompt]:
    people = _sample_people(rng, min_people, max_people)
    return [_build_lookup_prompt(rng, people, rng.choice(people))]


def _generate_sentiment(rng: random.Random) -> list[SyntheticPrompt]:
    sentiments = [("positive", vocabulary.POSITIVE_SENTENCES), ("negative", vocabulary.NEGATIVE_SENTENCES)]
    answer, sentences = rng.choice(sentiments)
    product = rng.choice(vocabulary.PRODUCTS)
    opinion = ". ".join(rng.sample(sentences, rng.randint(1, 3)))
    text = f"Review: I tried this {product}. {opinion}.\nIs the sentiment negative or positive? One word."
    return [SyntheticPrompt(text, max_tokens=8, answer=answer, choices=["positive", "negative"])]


def _generate_arithmetic(rng: random.Random) -> list[SyntheticPrompt]:
    left = rng.randint(2, 60)
    right = rng.randint(2, 20)
    operations = [("+", left + right)]
    if left > right:
        operations.append(("-", left - right))
    operator, result = rng.choice(operations)
    return [SyntheticPrompt(f"What is {left} {operator} {right}?", max_tokens=12, answer=str(result), scorer="numeric")]


def _generate_shared_prefix(rng: random.Random) -> list[SyntheticPrompt]:
    people = _sample_people(rng, 8, 32)
    subjects = rng.sample(people, rng.randint(3, 5))
    return [_build_lookup_prompt(rng, people, subject) for subject in subjects]


def _generate_copy(rng: random.Random) -> list[SyntheticPrompt]:
    people = _sample_people(rng, 2, 5)
    description = _describe_people(people)
    text = f"Repeat this text exactly:\n\n{description}"
    return [SyntheticPrompt(text, max_tokens=16 * len(people) + 8, answer=description, scorer="rouge_l")]


def _generate_chat(rng: random.Random) -> list[SyntheticPrompt]:
    characters = f"a {rng.choice(vocabulary.JOBS)} and a {rng.choice(vocabulary.PETS)}"
    story_request = f"Write a story about {characters} in {rng.choice(vocabulary.STORY_SETTINGS)}."
    introduction = f"I am a {rng.choice(vocabulary.JOBS)} in {rng.choice(vocabulary.CITIES)}."
    advice_request = f"{introduction} How can I {rng.choice(vocabulary.SKILLS)}?"
    text = rng.choice([story_request, advice_request])
    return [SyntheticPrompt(text, max_tokens=rng.choice([24, 32, 48, 64]))]


def _generate_summary(rng: random.Random) -> list[SyntheticPrompt]:
    description = _describe_people(_sample_people(rng, 8, 20))
    text = f"{description}\n\nDescribe this group of people in your own words."
    return [SyntheticPrompt(text, max_tokens=rng.choice([48, 64]))]


FAMILIES = {
    "sentiment": TaskFamily(_generate_sentiment, 0.307),
    "arithmetic": TaskFamily(_generate_arithmetic, 0.14),
    "lookup": TaskFamily(partial(_generate_lookup, min_people=1, max_people=4), 0.34),
    "long_lookup": TaskFamily(partial(_generate_lookup, min_people=8, max_people=20), 0.05),
    "long_context": TaskFamily(partial(_generate_lookup, min_people=36, max_people=64), 0.013),
    "shared_prefix": TaskFamily(_generate_shared_prefix, 0.03),
    "copy": TaskFamily(_generate_copy, 0.06),
    "chat": TaskFamily(_generate_chat, 0.045),
    "summary": TaskFamily(_generate_summary, 0.015),
}


def generate_requests(count: int, seed: int = 0) -> list[Request]:
    """Generate `count` requests with distinct prompts. For one `seed`, a longer workload starts with a shorter one."""
    rng = random.Random(seed)
    requests: list[Request] = []
    used_texts: set[str] = set()
    group_counts = dict.fromkeys(FAMILIES, 0)
    while len(requests) < count:
        # The family that is furthest below its share is next, so that a small workload covers every family.
        task = min(FAMILIES, key=lambda name: group_counts[name] / FAMILIES[name].group_share)
        group_counts[task] += 1
        prompts = _draw_unused_prompts(FAMILIES[task], rng, used_texts)
        used_texts.update(prompt.text for prompt in prompts)
        requests.extend(_build_requests(prompts, task, group=f"{task}-{group_counts[task]}"))
    return requests[:count]


def _draw_unused_prompts(family: TaskFamily, rng: random.Random, used_texts: set[str]) -> list[SyntheticPrompt]:
    """Draw a group that has no text in `used_texts`. Return an empty list if every attempt has one."""
    for _ in range(_MAX_ATTEMPTS):
        prompts = family.generate_group(rng)
        if used_texts.isdisjoint(prompt.text for prompt in prompts):
            return prompts
    return []


def _build_requests(prompts: list[SyntheticPrompt], task: str, group: str) -> list[Request]:
    return [
        Request(
            request_id=f"{group}-{number}" if len(prompts) > 1 else group,
            messages=[{"role": "user", "content": prompt.text}],
            max_tokens=prompt.max_tokens,
            task=task,
            group=group,
            answer=prompt.answer,
            scorer=prompt.scorer,
            choices=list(prompt.choices) if prompt.choices else None,
        )
        for number, prompt in enumerate(prompts, 1)
    ]
