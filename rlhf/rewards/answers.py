"""Finding the answer that a completion states, and deciding whether it is the gold answer.

math-verify decides whether two expressions are equal. It is given nothing else, because on prose it is too
generous for a reward: it takes `4m` and `4 \\text{ million}` for 4, `2 3` for 5, and "listen" for "silent".
"""

import math
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

from rlhf.models.reasoning import final_answer
from rlhf.rewards.symbolic import are_equal

LONGEST_EXPRESSION = 1000

_MARK = re.compile(
    # With more lines after it, only a number follows ####, since "#### Step 3" is a Markdown heading.
    r"(?P<line>####)(?= *[-−$]*[\d,.]+ *$|[^\n]{0,1000}+\s*\Z)|(?P<box>\\(?:boxed|fbox)\s*\{)|<answer>",
    re.MULTILINE,
)
# GSM8K's calculator notes, which a model that was tuned on it writes, and reasoning in the middle of a line.
_ASIDE = re.compile(r"<<[^<>=\n]*=[^<>\n]*>>|(?<=\S) ?<think>.*?(?:</think>|\Z)", re.DOTALL)
_BETWEEN_BOXES = re.compile(r"(?:[\s$,]|\\[()]|\\text\{|\})*(?:,|\bor\b|\band\b)(?:[\s$}]|\\[()])*")
_ANSWER_IS = re.compile(r"\banswer(?: is\b[*_]*:?|[*_]*:)[*_]*\s*", re.IGNORECASE)
_CORRECTION = re.compile(r"\b(?:no,|wait|actually|correction|wrong|mistake|instead|should be)", re.IGNORECASE)
_INLINE_MATH = (
    r"\$\$[^$]+\$\$|(?<![\\\d])\$(?=\S)(?:\\\$|[^$\n])+(?<=[^\s\\])\$(?!\d)|\\\(.+?\\\)|\\\[.+?\\\]"
)
_TOKEN = re.compile(rf"(?:{_INLINE_MATH}|\S)+|\n", re.DOTALL)
_OPERATOR = re.compile(r"[-−+*/^×÷·=x<>≤≥≠±]|\\(?:times|cdot|div|pm)|or")
_OPERAND = re.compile(r"\d|\\|^\W*[a-zπ]\W*$")

_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox)\s*\{([^{}]*)\}")
_FUNCTIONS = r"sqrt|(?:arc)?(?:sin|cos|tan)h?|sec|csc|cot|log|ln|exp|pi|inf(?:ty|inity)?"
_CHANGES_A_NUMBER = re.compile(
    rf"\b(?:{_FUNCTIONS}|hundred\w*|thousand\w*|[mb]illion\w*|trillion\w*|squared|cubed|factorial|half(?!-)|halves"
    r"|thirds|fourths|fifths|tenths|negative|minus|plus|root|not|\w+n't|or|than|least|most)\b",
    re.IGNORECASE,
)
_UNIT_SYMBOLS = r"[kcm]m|[km]g|m[lL]|lbs?|oz|ft|mph|hrs?|mins?|[ap]m|st|nd|rd|th|[KMGT]B"
_UNIT = re.compile(
    r"(?<=[\d})π%])(?:"
    rf"\s*(?P<latex>(?:\\(?:text\w*|mathrm|mbox)\s*\{{(?!\s*[ei]\s*\}})[^{{}}\d]*\}}[\s/]*)+)"
    rf"|\s*(?P<symbol>{_UNIT_SYMBOLS}|°\s?[CF]?|[€£円元个])"
    r"|\s+(?P<words>[mgshL](?:/[sh])?|[^\W\d]{2}(?:[^\W\d]|[ '’/.,-])*|an? [a-z ]+)"
    r")(?:\^\{?[23]\}?|[²³])?$"
)
_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)(?: ?/ ?0*([1-9]\d*))?(\\%)?")
_LEADING_WORDS = re.compile(r"(?:[^\W\d]+[,'’]? )*(?!twice |over |under )[^\W\d]{2,}[:,]?\s+(?=[-+\d.\\])")
_ARITHMETIC = re.compile(r"(?:[\d.\s()+*-]|\\times|\\cdot)+")
# An inequality, several equations, or one that is still to be solved, such as 2x = 6.
_NOT_ONE_VALUE = re.compile(
    r"[<>!]=|, |(?:,(?!\d)|\\q?quad).*=|;|\b(?:or|and)\b|^\W*(?:\d+[a-z]|[a-z] ?[-+^*/] ?\{?\d+\}?) ?="
)
_IN_BASE = re.compile(r"-?[\dA-F.]+_\{?(\d+)\}?")
_REPEATING = re.compile(r"(\d{0,20})\.(\d{0,20})\\(?:overline|bar)\{(\d{1,20})\}")
_CHOICE_LABEL = re.compile(r"^\s*(?:\\text\w*\{\s*\([A-E]\)[\s\\]*\}|\([A-E]\) )[\s\\,~]*?(?=[-\d]|\\[a-z])")
_CHOICE = re.compile(r"\(?([a-j])\)?")
_CLEANUPS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"\\?\$|(?<!\\)\\[()\[\]!]|[€£¥₹](?=\d)|`": "",
        r"(?<!\\)\\[,;: ]|~|\s+": " ",
        r"^[\s*_\"“]+|[\s*_\"”.,;:。]+$": "",
        r"[−–]": "-",
        r"^- ": "-",
        r"^\((-?[\d./]+)\)$": r"\1",
        r"\*\*": "^",
        r"[×·]": r" \\times ",
        r"√(\d+|\w|\([^()]*\))": r"\\sqrt{\1}",
        r"\^ ?\{? ?\\circ ?\}?|\\degree": "°",
        r"\{,\}": ",",
        r" *(?:\\?%|\bpercent\b|\\text\{ ?(?:percent|\\%)\})": r"\\%",
        r"^(-?\d+) (\d+)/(\d+)\b": r"\1\\frac{\2}{\3}",
    }.items()
]
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])|^-?[1-9]\d{0,2}(?: \d{3})+(?!\d)")


def gold_answers(cell: Any) -> list[str]:
    """A list of texts, or of one item, holds answers that are each right. One of numbers is one answer."""
    are_several = isinstance(cell, list) and (len(cell) <= 1 or all(isinstance(item, str) for item in cell))
    return list(filter(None, map(_gold_answer, cell if are_several else [cell])))


def _gold_answer(cell: Any) -> str:
    """What a row's `answer` holds, which may be a worked solution with a marked answer. Empty if nothing."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    text = f"{cell:.15g}" if isinstance(cell, float) else str(cell)
    text = final_answer(text) or text
    return (_marked(text) or text).strip()


def is_correct(text: str, gold: str) -> bool:
    """Whether the answer that `text` states is `gold`."""
    text = _ASIDE.sub("", text)
    marked = _marked(text)
    if _as_words(text if marked is None else marked) == _as_words(gold):
        return True
    if not _is_math(gold):
        return _is_same_text(_after_answer_is(text) if marked is None else marked, gold)
    if marked is not None:
        return _is_same_math(marked, gold)
    if _number(_value_and_unit(gold)[0]) is not None:
        return _is_same_math(_last_expression(text), gold)
    stated = _after_answer_is(text)
    return _is_same_math(stated if _is_math(stated) else _last_expression(text), gold)


def _marked(text: str) -> str | None:
    """What the last mark holds: the line after #### as in GSM8K, \\boxed{…} or <answer>…</answer>."""
    marks = list(_MARK.finditer(text))
    if not marks:
        return None
    last, rest = marks[-1], text[marks[-1].end() :]
    if not last["box"]:  # A stop string may have taken </answer> off.
        return rest.partition("</answer>")[0].partition("\n" if last["line"] else "</answer>")[0]
    # "\boxed{3} or \boxed{4}" is one answer of two parts, and not a guess that counts.
    boxes: list[str] = []
    end = len(text)
    for mark in reversed(marks):
        box = _braced(text, mark.end(), end) if mark["box"] else None
        if box is None or (boxes and not _BETWEEN_BOXES.fullmatch(text, mark.end() + len(box) + 1, end)):
            break
        boxes.append(box)
        end = mark.start()
    return ", ".join(dict.fromkeys(reversed(boxes)))


def _braced(text: str, start: int, end: int) -> str | None:
    """From `start` to the brace that closes the one before it."""
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start, end):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : brace.start()]
    return None


def _after_answer_is(text: str) -> str:
    """The line after the last "answer is" or "Answer:". Without one, all of `text`."""
    *before, rest = _ANSWER_IS.split(text)
    return rest.partition("\n")[0] if before else text


def _last_expression(text: str) -> str:
    """The last number with what is joined to it, so that "x + 1" is not taken for 1.

    If the text says "the answer is" and then a number, and does not take it back, that one.
    """
    last_digit = re.search(r"\d\D*\Z", text)
    if last_digit is None:
        return ""
    text = text[max(last_digit.start() - LONGEST_EXPRESSION, 0) : last_digit.start() + LONGEST_EXPRESSION]
    found = list(_TOKEN.finditer(text))
    tokens = [token[0] for token in found]
    first = max(index for index, token in enumerate(tokens) if re.search(r"\d", token))
    stated = [mark.end() for mark in _ANSWER_IS.finditer(text, 0, found[first].end())]
    if stated and not _CORRECTION.search(text, stated[-1], found[first].start()):
        following = next(index for index, token in enumerate(found) if token.end() > stated[-1])
        first = following if re.search(r"\d", tokens[following]) else first

    def joins(operator: int, operand: int) -> bool:
        is_inside = 0 <= operand < len(tokens)
        return bool(is_inside and _OPERATOR.fullmatch(tokens[operator]) and _OPERAND.search(tokens[operand]))

    last = first
    while joins(first - 1, first - 2):
        first -= 2
    while joins(last + 1, last + 2):
        last += 2
    if "or" in tokens[first:last] and "=" in "".join(tokens[first : last + 1]):  # "twice 4, or 2 * 4 = 8"
        first += tokens[first:last].index("or") + 1
    before, after = "".join(tokens[first - 1 : first]), "".join(tokens[last + 1 : last + 2])
    ends_clause = tokens[last].endswith(tuple(".,;:!?"))
    is_mixed_number = before.isdecimal() and "/" in tokens[first]
    first -= bool(is_mixed_number or (before != "or" and _CHANGES_A_NUMBER.fullmatch(before)))
    last += bool(not ends_clause and re.match(r"%|percent\b", after))
    last += bool(not ends_clause and after != "or" and _CHANGES_A_NUMBER.match(after))
    expression = " ".join(tokens[first : last + 1]).rstrip(".,;:!?*")  # In prose, "6!" is no factorial.
    if expression.count("(") != expression.count(")"):
        expression = expression.strip("()")
    # Markup, a label, a unit after a slash or a hyphen, and scripts that write no spaces.
    edges = r"</?\w+>|[^\x00-\u2fff]+|^[*_]*[A-Za-z]{2,}[*_]*:|[/-][a-z]{2,}[a-z-]*$"
    edges += r"|(?<=\d)(?:[mgL]|[a-z]{4,})$"  # In prose, 12m is a length and no product.
    return next((part for part in reversed(re.split(edges, expression)) if re.search(r"\d", part)), "")


def _cleaned(text: str) -> str:
    """Without markup, and with one spelling for each sign."""
    for pattern, replacement in _CLEANUPS:
        text = pattern.sub(replacement, text)
    return text


def _as_words(text: str) -> str:
    """For comparing as text, without markup or case."""
    if len(text) > LONGEST_EXPRESSION:
        return text.strip().casefold()
    return " ".join(_cleaned(_TEXT.sub(r"\1", text)).casefold().split()) or text.strip()


def _is_math(text: str) -> bool:
    """Words, codes such as B12, dates and times are compared as text."""
    if len(text) > LONGEST_EXPRESSION:
        return False
    value = _value_and_unit(text)[0]
    letters = re.sub(rf"\\(?:begin|end)\{{\w+\}}|\\[a-zA-Z]+|\b(?:{_FUNCTIONS}|and|or)\b", " ", value)
    has_words = re.search(r"[^\W\d_]{4}", letters) or re.fullmatch(r"[^\W\d][\w .,']*", value)
    is_code = re.fullmatch(r"\(\w\)|\d+(?:-\d+)+|\d+(?:[/.]\d+){2,}|\d+(?::\d\d)+", value)
    return not (has_words or is_code)


def _is_same_text(stated: str, gold: str) -> bool:
    stated, gold = _as_words(stated), _as_words(gold)
    if not (choice := _CHOICE.fullmatch(gold)):
        return stated == gold
    # A letter of a multiple choice may come with its option's text, but not with another letter.
    stated = re.split(r" (?:because|since) ", stated)[0]
    letters = re.findall(r"(?:^|[\s(])([a-j])(?:[).:,]|$)", stated)
    return letters == [choice[1]] and bool(re.match(r"(?:option |choice )?\(?[a-j](?:[).:]|$)", stated))


def _is_same_math(stated: str, gold: str) -> bool:
    if len(stated) > LONGEST_EXPRESSION:
        return False
    right, right_unit = _value_and_unit(gold)
    right_number = _number(right)
    if right_number is not None and "=" in stated:
        if _NOT_ONE_VALUE.search(stated):
            return False
        stated = re.sub(r"= ?[A-Za-z]\W*$", "", stated).rpartition("=")[2]  # Also from "20 = x".
    value, unit = _value_and_unit(_CHOICE_LABEL.sub("", stated))
    if (words := _LEADING_WORDS.match(value)) and not _CHANGES_A_NUMBER.search(words[0]):
        value = _value_and_unit(value[words.end() :])[0]
    if not value or _units_differ(unit, right_unit) or _notations_differ(value, right):
        return False
    if right_number is not None and (number := _number(value)) is not None:
        if value.endswith("%") != right.endswith("%"):  # 20% is 0.2, and also what "what percent" asks for.
            scale = Fraction(1, 100) if value.endswith("%") else 100
            return right_number in (number, number * scale)
        if number == right_number or "." not in value + right or abs(number - right_number) > 1e-6:
            return number == right_number
    # Copying out "17*23" does not answer "What is 17*23?", and two numbers in a row are two guesses.
    elif (right_number is not None and _ARITHMETIC.fullmatch(value)) or re.search(r"(?<![\w^])\d+ \d", value):
        return False
    return value == right or are_equal(right, value)


def _units_differ(first: str, second: str) -> bool:
    """A unit may be left out, or abbreviated to some of its letters. Two symbols are compared whole."""
    if not first or not second:
        return False
    short, long = sorted((unit.replace("foot", "feet") for unit in (first, second)), key=len)
    if len(long) <= 2:
        return short != long
    letters = re.findall(r"[^\W_]", short.removesuffix("s") or short)
    is_abbreviation = bool(letters) and re.match(".*?".join(letters), long) is not None
    return not (is_abbreviation or short[:3] == long[:3])


def _notations_differ(first: str, second: str) -> bool:
    """math-verify ignores a number's base, and takes a set for a tuple."""
    bases = {found[1] for text in (first, second) if (found := _IN_BASE.fullmatch(text))}
    openings = {text.removeprefix("\\left").removeprefix("\\")[:1] for text in (first, second) if "," in text}
    return len(bases) > 1 or ("{" in openings and not openings.isdisjoint("(["))


def _value_and_unit(text: str) -> tuple[str, str]:
    """As LaTeX. Words such as "million" are no unit, and stay in the value."""
    text, unit = _cleaned(text), ""
    if whole := _TEXT.fullmatch(text):
        text = _cleaned(whole[1])
    if (found := _UNIT.search(text)) and not _CHANGES_A_NUMBER.search(found[0]):
        text, unit = text[: found.start()], _TEXT.sub(r"\1", found[0]).strip().lower().replace("°", "degrees")
    text = _REPEATING.sub(_as_fraction, text)
    is_list = re.search(r"^\\?[(\[{].*,", text)
    text = text if is_list else _THOUSANDS.sub(lambda number: re.sub("[, ]", "", number[0]), text)
    return _TEXT.sub(r"\1", text).removesuffix("°").strip(), unit


def _as_fraction(repeating: re.Match[str]) -> str:
    whole, fixed, cycle = repeating.groups()
    value = (int(whole + fixed or 0) + Fraction(int(cycle), 10 ** len(cycle) - 1)) / 10 ** len(fixed)
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _number(value: str) -> Fraction | None:
    """A decimal or a fraction. A percentage gives the number before its sign."""
    found = _NUMBER.fullmatch(re.sub(r"^(-?)\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1\2/\3", value))
    return found and Fraction(Decimal(found[1])) / int(found[2] or 1)
