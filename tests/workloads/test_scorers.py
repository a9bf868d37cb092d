import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, strategies

from rrlab.storage.readers import read_json_lines
from rrlab.workloads.defects import detect_output_defect
from rrlab.workloads.option_letters import extract_option_letter
from rrlab.workloads.outputs import Output
from rrlab.workloads.quantities import extract_final_quantity
from rrlab.workloads.requests import Request
from rrlab.workloads.scorers import SCORERS, score_letter, score_rouge_l
from rrlab.workloads.similarity import compute_similarity

WORD_LISTS = strategies.lists(strategies.sampled_from("abcd"), min_size=1, max_size=12)


@pytest.mark.parametrize(
    ("fields", "output", "expected_score"),
    [
        ({"answer": "New York"}, "In new york.", 1),
        ({"answer": "cat"}, "A catalogue", 0),
        ({"answer": "3"}, "It is 3.5", 0),
        ({"answer": "北京"}, "首都是北京。", 1),
        ({"answer": 1200, "scorer": "numeric"}, "7 x 9... so $1,200.00.", 1),
        ({"answer": "-4", "scorer": "numeric"}, "1 - 5 = 4", 0),
        ({"answer": "yes", "scorer": "exact"}, " Yes. ", 1),
        ({"answer": "no", "choices": ["yes", "no"]}, "yes or no", 0),
        ({"answer": "a b c d", "scorer": "rouge_l"}, "a c", 2 / 3),
    ],
)
def test_output_is_scored_by_request_scorer(fields, output, expected_score):
    request = Request(request_id=1, messages=[{"role": "user", "content": "hi"}], max_tokens=4, **fields)
    assert request.score_output(output) == pytest.approx(expected_score)


@pytest.mark.parametrize(
    "output",
    ["B", " b.", "**B**", "(B) blue", "A good guess is B", "I think B.", "Not A. The answer is B", "答案是B", "It's B"],
)
def test_option_letter_is_extracted_from_text(output):
    assert [score_letter(output, option) for option in "ABI"] == [0, 1, 0]


def compute_lcs_length(first, second):
    """Return the length of the longest common subsequence, by the textbook recurrence."""
    row = [0] * (len(second) + 1)
    for first_word in first:
        previous_row = row
        row = [0]
        for index, second_word in enumerate(second):
            row.append(previous_row[index] + 1 if first_word == second_word else max(previous_row[index + 1], row[-1]))
    return row[-1]


@given(WORD_LISTS, WORD_LISTS)
def test_rouge_l_matches_dynamic_programming(output_words, answer_words):
    expected = 2 * compute_lcs_length(output_words, answer_words) / (len(output_words) + len(answer_words))
    assert score_rouge_l(" ".join(output_words), " ".join(answer_words)) == pytest.approx(expected)


def test_similarity_is_rounded_to_four_decimals():
    assert compute_similarity("a c", "a b c d") == 0.6667


def score_output(output, answer, scorer="contains", **fields):
    messages = [{"role": "user", "content": "hi"}]
    request = Request(request_id=1, messages=messages, max_tokens=4, answer=answer, scorer=scorer, **fields)
    return request.score_output(output)


@pytest.mark.parametrize(
    "reasoning",
    [
        "<think>Oslo?</think>\n\n",
        "Oslo?</think>",
        "<think>\n\n</think><think>Oslo?</think>",
        "[THINK]Oslo?[/THINK]",
        "<seed:think>Oslo?</seed:think>",
        "<|channel>thought\nOslo?<channel|>",
        "<|channel|>analysis<|message|>Oslo?<|end|><|start|>assistant<|channel|>final<|message|>",
    ],
)
def test_reasoning_is_not_scored(reasoning):
    assert score_output(f"{reasoning}Bergen", "Oslo") == 0
    assert score_output(f"{reasoning}Bergen", "Bergen", "exact") == 1


def test_unclosed_reasoning_is_an_empty_answer():
    assert score_output("<think>\nOption B looks", "B", "letter") == 0
    assert detect_output_defect(Output("<think>\nOption B looks")) == "empty"


def test_json_after_reasoning_is_valid():
    assert detect_output_defect(Output("<think>x</think>{}"), {"response_format": {"type": "json_object"}}) is None


def test_similarity_ignores_reasoning():
    assert compute_similarity("<think>a</think>b", "<think>c</think>b") == 1


@pytest.mark.parametrize(
    ("text", "expected_value"),
    [
        (r"He saves \boxed{96} dollars in 4 weeks.", 96),
        (r"\boxed{3}, no: \boxed{4}", 4),
        (r"$\boxed{4{,}250}$", 4250),
        (r"\boxed{4\,250}", 4250),
        (r"\boxed{4,\!250}", 4250),
        (r"\boxed{\$1,200.50}", 1200.5),
        (r"\boxed{12 \text{ m}^2}", 12),
        (r"\boxed{3\,\mathrm{m\,s^{-1}}}", 3),
        (r"\boxed{30^\circ}", 30),
        (r"\boxed{x = -5}", -5),
        (r"\boxed{-\dfrac{3}{4}}", -0.75),
        (r"\boxed{\frac34}", 0.75),
        (r"\boxed{1\frac{1}{2}}", 1.5),
        (r"\boxed{2^{10}}", 1024),
        (r"\boxed{\frac{1 + \sqrt{5}}{2}}", (1 + 5**0.5) / 2),
        (r"\boxed{1 + \sqrt{2}}", 1 + 2**0.5),
        (r"\boxed{\frac{\pi}{2}}", math.pi / 2),
        (r"So it is $2\sqrt{3}$.", 2 * 3**0.5),
        (r"about \(1.6 \times 10^{-14}\) kg", 1.6e-14),
        ("about 3 \u00d7 10⁸ m/s", 3e8),
        ("1.5e3", 1500),
        ("<answer>7</answer> of 9", 7),
        ("The answer is 42, which is 6 times 7.", 42),
        ("The answer is 12 + 7 = 19", 19),
        ("The answer to 12 + 7 is 19.", 19),
        ("Answer: 3. Wait, 2 + 2 = 4", 4),
        ("#### 1. Add\nThat gives 18.", 18),
        ("#### 18\nThat took 2 steps.", 18),
        ("He saves **$96** in 4 weeks.", 96),
        ("**Step 3:** the total is 18", 18),
        ("It is 3/4.", 0.75),
        ("It is 1 1/2 cups", 1.5),
        ("1½", 1.5),
        ("It is .5", 0.5),
        ("so...5", 5),
        ("12 m²", 12),
        ("-$5", -5),
        ("$-5", -5),
        ("\u22125 °C", -5),
        ("negative 5", -5),
        ("pages 3-5", 5),
        ("7 - 5", 5),
        ("1.234,56 €", 1234.56),
        ("3,5", 3.5),
        ("1\u202f000\u202f000", 1e6),
        ("₹1,20,000", 120000),
        ("1,2,3", 3),
        ("5 on 3/4/2020", 5),
        (r"\boxed{0{,}5}", 0.5),
        ("答案是-42。", -42),
        ("٤٢", 42),
        ("**Answer:**\n18\n\nCheck: 16 - 7 = 9", 18),
        ("**Answer:**\n3 apples cost $6.\nSo 9 cost $18.", 18),
        ("### Final Answer\n\\[\n18\n\\]\nfor 9 eggs", 18),
        ("Final answer:\n1. Add 9 and 9.\n2. That gives 18.", 18),
        ("18\n\nShe sells 9 eggs at $2.", 18),
        ("9\n+ 9\n18", 18),
        ('{"answer": 18, "confidence": 0.9}', 18),
        ("The answer is approximately 3.5 hours for 2 people.", 3.5),
        ("The answer is 12, because 24 / 12 = 2.", 12),
    ],
)
def test_final_number_is_extracted(text, expected_value):
    assert extract_final_quantity(text).value == pytest.approx(expected_value, rel=1e-12, abs=0)


@pytest.mark.parametrize(
    "text",
    [
        "none",
        "1/0",
        "9" * 5000,
        r"\boxed{3, 4}",
        r"\boxed{x + 1}",
        r"\boxed{2x}",
        r"\boxed{\log 2}",
        r"\boxed{5!}",
        r"\boxed{0.\overline{3}}",
        r"\boxed{\frac{x}{2}}",
        r"\boxed{\sqrt{-1}}",
        r"\boxed{9^{9^{9^{9}}}}",
        r"\boxed{(9^{999})^{999}}",
        r"\boxed{1+" + "(" * 30 + "1" + ")" * 30 + "}",
    ],
    ids=lambda text: text[:24],
)
def test_text_without_one_finite_value_has_no_number(text):
    assert extract_final_quantity(text) is None


@pytest.mark.parametrize(
    ("output", "answer", "expected_score"),
    [
        (r"\boxed{\frac{1}{4}}", "3/4", 0),
        (r"\boxed{\frac{3}{4}}", "0.75", 1),
        (r"\boxed{50\%}", "0.5", 1),
        ("50%", "50", 1),
        ("0.5%", "50%", 0),
        ("$1.2 million", "1200000", 1),
        ("$40k", "40000", 1),
        (r"\boxed{3 i}", "3i", 1),
        ("10000000001", "10000000000", 0),
    ],
)
def test_numbers_are_compared_by_value(output, answer, expected_score):
    assert score_output(output, answer, "numeric") == expected_score


def test_latex_is_scored_outside_the_main_thread():
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(score_output, r"\boxed{\sqrt{49}}", "7", "numeric").result() == 1


@given(strategies.lists(strategies.sampled_from([*"019 .,-/^{}()%A*", r"\boxed{", r"\frac", r"\sqrt", "</think>"])))
def test_every_scorer_accepts_malformed_output(fragments):
    for scorer in SCORERS.values():
        assert 0 <= scorer("".join(fragments), "1") <= 1


@pytest.mark.parametrize(
    ("output", "expected_letter"),
    [
        ("The answer is A because B is too light.", "A"),
        ("Answer: A since B is too light.", "A"),
        ("Answer: A good guess is B", "B"),
        ("The answer is a metal: C", "C"),
        ("Answer: c", "C"),
        ("**Answer:** (d)", "D"),
        ('{"answer": "C"}', "C"),
        ("b. 12", "B"),
        ("B. Vitamin C is the best", "B"),
        ("C\n\nA is correct only if x > 0", "C"),
        ("I would pick option c.", "C"),
        (r"A is too small. The final answer is $\boxed{\text{C}}$", "C"),
        ("A is too small, so C is correct.", "C"),
        ("Not A, but D", "D"),
        ("At 20 °C, it is B", "B"),
        ("Después de A, la respuesta es B", "B"),
        ("Día tras día, B", "B"),
        ("A不对。答案\uff1aC", "C"),
        ("Ответ: Б", "Б"),
        ("I cannot tell.", None),
        ('{"answer": "c"}', "C"),
        ("A) no\nB) no\nC) yes\n\n**Final Answer**\nC", "C"),
        ("A) no\nB) yes\n\nI choose B.", "B"),
        ("A. no\nB. yes\nThus, **B**", "B"),
        ("Option A fails. The correct answer is therefore B.", "B"),
        ("Option A fails. The answer to the question is B.", "B"),
        ("Let X be the mass. This corresponds to option (D).", "D"),
        (r"A is 3. \boxed{\text{Option C}}", "C"),
        ("Answer: B\nIf the answer is A, x is negative.", "B"),
    ],
)
def test_selected_letter_is_extracted(output, expected_letter):
    assert extract_option_letter(output) == expected_letter


@pytest.mark.parametrize(
    ("output", "answer", "expected_score"),
    [
        ("यह दिल्ली है।", "दिल्ली", 1),
        ("दिन", "दीन", 0),
        ("ข้าว", "ข่าว", 0),
        ("ນະຄອນຫຼວງວຽງຈັນ", "ວຽງຈັນ", 1),
        ("수도는 서울입니다.", "서울", 1),
        ("İSTANBUL", "istanbul", 1),
        ("مِصْر", "مصر", 1),
        ("共有42个", "42", 1),
        ("__Oslo__", "Oslo", 1),
        ("It costs $1,200.", "1200", 1),
        ("It is \u22125", "5", 0),
        ("It costs $18.00.", "18", 1),
        ("It is 3.5km", "3", 0),
        ("Use C++.", "C#", 0),
        ("That is a hard one: B", "A", 0),
    ],
)
def test_whole_words_are_found_in_every_script(output, answer, expected_score):
    assert score_output(output, answer) == expected_score


def test_exact_compares_the_box_and_its_operators():
    assert [score_output(r"So \boxed{x^2 + 1}", answer, "exact") for answer in ("x^2+1", "x^2-1")] == [1, 0]


def test_exact_compares_inequalities():
    assert [score_output("x > 5", answer, "exact") for answer in ("x>5", "x < 5")] == [1, 0]


@pytest.mark.parametrize(
    ("output", "choices", "expected_choice"),
    [
        ("That is a hard one: B", ["A", "B", "C"], "B"),
        ("It isn't positive, but negative.", ["positive", "negative"], "negative"),
        ("The positive words are ironic. Answer: negative", ["positive", "negative"], "negative"),
        ("It is not spam.", ["spam", "not spam"], "not spam"),
        ("C++", ["C", "C#", "C++"], "C++"),
    ],
)
def test_selected_choice_is_scored(output, choices, expected_choice):
    assert [choice for choice in choices if score_output(output, choice, choices=choices)] == [expected_choice]


def test_boxed_choice_precedes_earlier_mentions():
    assert score_output(r"Yes or no? \boxed{\text{no}}", "no", choices=["yes", "no"]) == 1


def test_scores_match_those_published_for_gemma(reference_directory):
    records = [record for _, record in read_json_lines(reference_directory / "quality/gemma4-31b-outputs.jsonl")]
    scorers = {"gsm8kor": SCORERS["numeric"], "mmlupro": SCORERS["letter"]}
    records = [record for record in records if record["task"] in scorers]
    scores = [scorers[record["task"]](record["output"], record["answer"]) for record in records]
    assert len(scores) == 1350
    assert scores == [record["score"] for record in records]
