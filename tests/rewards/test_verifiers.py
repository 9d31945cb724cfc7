"""Rule-based rewards pay for the right answer, and for nothing else."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf.data.rows import as_messages
from rlhf.rewards import exact_answer, length, regex
from rlhf.rewards.timeouts import call_within

RIGHT = [
    ("The answer is 42.\nI checked it 2 times.", "42"),
    ("Answer: 42\nConfidence: 9", "42"),
    (r"\boxed{0.1\overline{6}}", "1/6"),
    (r"\boxed{\textbf{(B) } 12}", "12"),
    (r"\boxed{3 \text{ ft}}", "3 feet"),
    (r"\boxed{3 \text{ metres}}", "3 meters"),
    (r"\boxed{40_{9}}", "40_9"),
    (r"\boxed{R+r}", "r+R"),
    ("I think the answer is C because it is red.", "C"),
    (r"\boxed{Paris}", ["Lutetia", "Paris"]),
    ("3 + 4 = 7\n#### 1,200\nQuestion 2", "First 5.\n#### 1200"),
    ("So she pays $1,200.00.", "#### 1,200"),
    (r"It is \boxed{72}, in 3 steps", 72),
    ("It is -$8.", "-8"),
    ("#### Step 3\nSo \\boxed{42} it is, in 3 steps.", "42"),
    (r"\boxed{\$1{,}000 \text{ a day}}", "1000"),
    ("#### paris.", "Paris"),
    ("#### She has 72 clips left.", "72"),
    ("#### **72**", "72"),
    ("#### 48 + 24 = 72", "72"),
    (r"#### \boxed{72}", "72"),
    ("So 48 + 24 = 72 clips (in all).", "72"),
    ("It costs $5 here and $6 there, so $11.", "11"),
    ("In all:\n- **72** clips", "72"),
    ("The answer is 6!", "6"),
    ("The answer is 14 for all 7 days.", "14"),
    ("The answer is 5. No, wait: 7.", "7"),
    ("**Answer:**18", "18"),
    ("She earns $15/hour.", "15"),
    ("He runs 12km.", "12"),
    ("It takes 3 hours (or 180 minutes).", "180"),
    ("答案是72个。", "72"),
    ("That is 6*7=$<<6*7=42>>42 in all.", "42"),
    ("He eats 100g of cake.", "100"),
    ("It is twice 4, or 2 * 4 = 8 plants.", "8"),
    ("So 20 = A.", "20"),
    (r"Sure. <think>\boxed{3}</think> It is 21.", "21"),
    (r"\boxed{- 5}", "-5"),
    ("0", 0),
    ("It is 0.3", 0.1 + 0.2),
    ("It is 0.00001", 1e-5),
    ("That is 1 1/2 cups.", "1.5"),
    (r"So it is $\frac{3}{4}$.", "0.75"),
    (r"So it is \( \frac{3}{4} \) of it.", "3/4"),
    ("So\n\\[\nx = 2^{5}\n\\]", "32"),
    (r"\boxed{\frac{1}{2}}", "0.5"),
    (r"\boxed{0.5}", r"\frac12"),
    (r"\boxed{\tfrac{10}{12}}", r"$\frac{5}{6}$"),
    (r"\boxed{-\dfrac{1}{8}}", "-0.125"),
    (r"\boxed{0.666667}", "2/3"),
    (r"\boxed{\frac{1}{\sqrt{2}}}", r"\frac{\sqrt2}{2}"),
    (r"\boxed{\frac{1}{\frac{1}{\sqrt{4}}}}", "2"),
    (r"\boxed{2√3}", r"\sqrt{12}"),
    (r"\boxed{3\sqrt{2} \text{ cm}^2}", r"\sqrt{18}"),
    (r"\boxed{12}", r"12\text{ inches}"),
    (r"\boxed{2π}", r"2\pi"),
    (r"\boxed{60^{\circ}}", "60"),
    ("It is 60°.", r"60^\circ"),
    (r"\boxed{35\%}", "0.35"),
    ("That is 35 percent.", "35"),
    (r"\boxed{35}", r"35\%"),
    (r"\boxed{10\,000}", r"10,\!000"),
    (r"\boxed{3 \times 10^{5}}", "300000"),
    (r"\boxed{5!}", "120"),
    (r"\boxed{y = 9}", "9"),
    (r"\boxed{9}", "y = 9"),
    (r"\boxed{(a+b)^2}", "a^2 + 2ab + b^2"),
    (r"\boxed{2+3i}", "3i+2"),
    ("The answer is $3 + 2t$.", "2t+3"),
    (r"\boxed{\left( 1, \frac{\pi}{2} \right)}", r"(1,\pi/2)"),
    (r"\boxed{[0, \infty)}", r"[0,\infty)"),
    (r"\boxed{\{3, 1\}}", r"\{1,3\}"),
    (r"$\boxed{3}$ and $\boxed{-1}$", "-1, 3"),
    (r"\boxed{[1,2,3]}", [1, 2, 3]),
    (r"\boxed{\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}"),
    (r"\boxed{\textbf{(B)}}", "B"),
    (r"\boxed{\textbf{(B) } 12}", "B"),
    ("The answer is (D).", "D"),
    (r"\boxed{\text{New York}}", "new york"),
    ("Answer: yes", "Yes"),
    (r"\boxed{4:30}", "4:30"),
    (r"First \boxed{3}, but that is wrong. It is \boxed{8}.", "8"),
    (r"\boxed{8}", r"We add them, and get $\boxed{8}$."),
    ("<answer>\n21\n</answer> after 3 tries", "21"),
    (r"<answer>It is $\boxed{21}$, by step 2</answer>", "21"),
    ("<think>Say 3.</think><answer>21", "21"),
    (r"<think>Try \boxed{3}.</think>It is 21.", "21"),
    (r"Try \boxed{3}.</think>It is 21.", "21"),
    (r"[THINK]\boxed{3}[/THINK]21", "21"),
]
WRONG = [
    ("The answer is 42.\nI checked it 2 times.", "2"),
    (r"\boxed{x=1,x=2,x=3}", "3"),
    (r"\boxed{x = 2 \quad x = 3}", "3"),
    (r"\boxed{x^2=4}", "4"),
    (r"\boxed{2x=6}", "6"),
    (r"\boxed{40_8}", "40_9"),
    (r"\boxed{5 \text{ minutes}}", r"5 \text{ months}"),
    (r"\boxed{5 \text{ miles}}", "5 meters"),
    (r"\boxed{\text{over } 5}", "5"),
    (r"\boxed{\{1,2\}}", "(1,2)"),
    (r"\boxed{r+R}", "2r"),
    (r"\boxed{1}", [1, 2]),
    ("It is 172", "72"),
    ("It is 72.5", "72"),
    ("It is -72", "72"),
    ("That leaves 80-8", "-8"),
    ("It is 1/2", "2"),
    ("#### 71, 72 or 73", "71"),
    ("72 at first, and then 5", "72"),
    ("#### Step 3\nSo it is 42.", "3"),
    (r"\boxed{\sqrt{2}}", "2"),
    ("No idea", "0"),
    ("Not Paris", "Paris"),
    ("Sure. <think>It may be 9", "9"),
    (r"\boxed{5 kg}", "5 km"),
    ("", "0"),
    (r"5, so \boxed{}", "5"),
    (r"\boxed{12", "12"),
    (r"\boxed{k+1}", "1"),
    ("It is k + 1.", "1"),
    ("It is 2^3.", "3"),
    (r"It is $\sqrt{7}$.", "7"),
    (r"It is \frac{1}{7}.", "7"),
    ("It is 3 or 4.", "4"),
    ("The answer is 3 or 4.", "3"),
    ("It is not 4.", "4"),
    ("It is 4 million.", "4"),
    ("It is 4y.", "4"),
    (r"\boxed{4t}", "4"),
    (r"\boxed{4m}", "4"),
    (r"\boxed{4 x}", "4"),
    (r"\boxed{4ab}", "4"),
    (r"\boxed{4\pi}", "4"),
    (r"\boxed{4\mathrm{i}}", "4"),
    (r"\boxed{\sin 4}", "4"),
    (r"\boxed{log 4}", "4"),
    (r"\boxed{4 \text{ million}}", "4"),
    (r"\boxed{4\text{ or 5}}", "4"),
    (r"\boxed{\text{not } 4}", "4"),
    (r"\boxed{\pm 4}", "4"),
    (r"\boxed{x \geq 4}", "4"),
    (r"\boxed{x >= 4}", "4"),
    (r"\boxed{x=3, x=4}", "4"),
    (r"\boxed{3} or \boxed{4}", "4"),
    (r"\boxed{4!}", "4"),
    (r"\boxed{2 3}", "5"),
    (r"\boxed{17 \times 23}", "391"),
    (r"\boxed{5 \text{ km}}", r"5 \text{ cm}"),
    (r"\boxed{0.67}", "2/3"),
    (r"\boxed{3.14}", r"\pi"),
    (r"\boxed{0.0000001}", "0.0000002"),
    (r"\boxed{10^{-20}}", "10^{-21}"),
    (r"\boxed{100000000000000000001}", "100000000000000000000"),
    (r"\boxed{(2,1)}", "(1,2)"),
    (r"\boxed{[0,1)}", "[0,1]"),
    (r"\boxed{listen}", "silent"),
    (r"\boxed{on}", "no"),
    (r"\boxed{2021-03-04}", "2021-04-03"),
    (r"\boxed{2:20}", "1:10"),
    (r"\boxed{A or B}", "A"),
    (r"\boxed{(A) (B)}", "A"),
    ("A cat sat.", "A"),
    (r"\boxed{1/0}", "1"),
    (r"<think>Try \boxed{3}.</think>It is 21.", "3"),
    (r"Try \boxed{3}.</think>", "3"),
    (r"<think>Try \boxed{3}.", "3"),
    (r"<think>No.</think>Well <think>\boxed{3}", "3"),
]


@pytest.mark.parametrize(("cases", "reward"), [(RIGHT, 1), (WRONG, 0)], ids=["right", "wrong"])
def test_exact_answer(cases, reward):
    rewards = exact_answer(*zip(*cases, strict=True))
    assert [case for case, given in zip(cases, rewards, strict=True) if given != reward] == []


def test_exact_answer_does_not_apply_to_a_row_without_an_answer():
    assert exact_answer(["72"] * 3, [None, " ", float("nan")]) == [None] * 3


@given(st.integers(-(10**7), 10**7), st.sampled_from([1, 2, 4, 5, 8]), st.integers(1, 9))
def test_every_spelling_of_a_number_is_right_and_its_neighbour_is_wrong(top, bottom, factor):
    value = Fraction(top, bottom)
    spellings = [f"{float(value):,.3f}", f"{top * factor}/{bottom * factor}", rf"\frac{{{top}}}{{{bottom}}}"]
    completions = [form % text for text in spellings for form in (r"\boxed{%s}", "By step 2, it is $%s$.")]
    assert exact_answer(completions, [str(value)] * 6) == [1] * 6
    assert exact_answer(completions, [str(value + Fraction(1, 1000))] * 6) == [0] * 6


PIECES = [
    r"\boxed{",
    "}",
    "{",
    "#### ",
    "<answer>",
    "answer is ",
    "$",
    "\n",
    " ",
    "or",
    "x",
    "7",
    "/",
    "=",
    ".",
]


@given(st.lists(st.sampled_from(PIECES) | st.text("(),-%\\٣²個", max_size=2), max_size=12).map("".join))
def test_no_text_without_the_answer_is_paid_or_breaks_the_verifier(text):
    assert exact_answer([text] * 3, ["58.5", "Paris", "y^2"]) == [0, 0, 0]


@pytest.mark.parametrize("piece", [r"\boxed{", "1 ", "1", "#### ", " ", "\n", "$a ", r"\(", "answer is "])
def test_a_long_repetitive_completion_takes_little_time(piece):
    started = time.process_time()
    assert exact_answer([piece * 20_000 + "1 z"] * 2, ["58", "Paris"]) == [0, 0]
    assert time.process_time() - started < 1


def test_an_answer_that_never_finishes_computing_is_wrong_on_any_thread_and_leaves_our_timer_running():
    def verify(*expressions):
        return exact_answer([rf"\boxed{{{text}}}" for text in expressions], ["1"] * len(expressions))

    def timed():
        return verify("7^{7^{7^7}}", "(10^{9})!", r"\sqrt{1^7}"), signal.getitimer(signal.ITIMER_REAL)[0] > 0

    assert call_within(timed, 60) == ([0, 0, 1], True)
    with ThreadPoolExecutor() as pool:
        slow = r"\binom{10^{4} \cdot 10^{4}}{5 \cdot 10^{7}}"
        assert pool.submit(verify, slow, r"\sqrt{1^8}").result(timeout=20) == [0, 1]


def test_an_interrupted_comparison_does_not_answer_the_next_one():
    with pytest.raises(TimeoutError):
        call_within(lambda: exact_answer([r"\boxed{\binom{900000000}{400000000}}"], ["1"]), 0.05)
    assert exact_answer([r"\boxed{\sqrt{1^9}}"], ["1"]) == [1]


def test_length_and_regex():
    assert length([[0] * size for size in (1, 4, 10)], target=4) == [-0.75, 0, -1.5]
    completions = ["<a>1\n2</a>", as_messages("So <a>1</a>", "assistant"), "<a>"]
    assert regex(completions, "<a>.*</a>") == [1, 1, 0]
    assert regex(completions, "<a>.*</a>", whole=True) == [1, 0, 0]


def test_regex_reads_the_answer_unless_it_checks_the_format_of_the_reasoning():
    completions = ["<think>a</think>\n7", "<think>7</think>a", "<think>7"]
    assert regex(completions, r"\d") == regex(completions, r"\d", whole=True) == [1, 0, 0]
    assert (
        regex(completions, r"<think>.*</think>.+", whole=True)
        == regex(completions, r"<\/think\>")
        == [1, 1, 0]
    )
