"""The rewards that ship with ultrajax. Each gives 1 or 0, and takes TRL's arguments."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

from ultrajax.config.tasks import GrpoConfig
from ultrajax.data.prompts import PromptList
from ultrajax.data.records.base import listed_fields
from ultrajax.errors import InputError

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
# GSM8K's "####" also begins a heading in Markdown, which has words, and more lines after it.
_AFTER_HASHES = re.compile(r"(?<!#)#{4,}+([ \t]*+[-$\d.,/]++[ \t\r]*+$|.*+\Z)", re.MULTILINE)
_BRACE = re.compile(r"\\boxed\s*\{|\\.|[{}]")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))")
_LATEX_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})")
_NUMBER = re.compile(
    r"(?:(?<![\w)])-\$?)?"  # a hyphen after a word or number is no sign
    r"(?:\d+/0*[1-9]\d*|(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:[eE][-+]?\d{1,3}(?!\d))?)"
)
_LONGEST_NUMBER = 1000  # characters
_TOLERANCE = Fraction(1, 10**9)  # relative: a float in a file is not quite its decimal


def shipped_rewards(keys: GrpoConfig) -> dict[str, Callable[..., Any]]:
    return {
        "exact_match": functools.partial(_compared, _same_text, keys.answer_field),
        "numeric": functools.partial(_compared, _same_number, keys.answer_field),
        "format": functools.partial(_formatted, re.compile(keys.format_pattern, re.DOTALL)),
    }


def require_answers(keys: GrpoConfig, prompts: PromptList) -> None:
    """A record without one is only left out; with none at all, nothing could be learned."""
    needing = keys.rewards_needing_answers
    if needing and all(prompt.record.get(keys.answer_field) is None for prompt in prompts):
        fields = listed_fields(next(iter(prompts)).record)
        raise InputError(
            f"The reward {needing[0]} needs answers, and no record has the field "
            f"{keys.answer_field!r}. The first has {fields}; name the right one in "
            "training.task.answer_field."
        )


def text_of(completion: Any) -> str:
    """Of a text, or of the last of some messages."""
    return completion if isinstance(completion, str) else completion[-1]["content"]


def final_answer(text: str) -> str:
    """The last marked answer, or else all that follows any reasoning."""
    text = text.rpartition("</think>")[2].strip()
    spans = [match.span(1) for mark in (_TAGGED, _AFTER_HASHES) for match in mark.finditer(text)]
    start, end = max([*spans, *_boxes(text)], default=(0, len(text)))
    return text[start:end].strip()


def _boxes(text: str) -> Iterator[tuple[int, int]]:
    """The span inside each of LaTeX's boxes, where braces nest to any depth."""
    opened = []
    for brace in _BRACE.finditer(text):
        if brace[0].endswith("{") and brace[0] != r"\{":
            opened.append(brace)
        elif brace[0] == "}" and opened and (first := opened.pop())[0] != "{":
            yield first.end(), brace.start()


def last_number(text: str) -> Fraction | None:
    text = final_answer(text).replace("\N{MINUS SIGN}", "-")
    text = _LATEX_FRACTION.sub(r"\1\2/\3\4", _LATEX_THOUSANDS.sub(",", text))
    found = _NUMBER.findall(text)
    if not found or len(found[-1]) > _LONGEST_NUMBER:
        return None
    return Fraction(found[-1].replace(",", "").replace("$", ""))


def _same_text(completion: str, answer: str) -> bool:
    return final_answer(completion) == final_answer(answer)


def _same_number(completion: str, answer: str) -> bool:
    found, wanted = last_number(completion), last_number(answer)
    if wanted is None:
        raise InputError(f"the answer {answer[:60]!r} holds no number.")
    slack = 0 if wanted.denominator == 1 else _TOLERANCE * abs(wanted)
    return found is not None and abs(found - wanted) <= slack


def _compared(
    same: Callable[[str, str], bool], field: str, /, completions: Sequence[Any], **fields: Any
) -> list[float]:
    """An answer that is a list allows any of its entries."""
    rewards = []
    for index, completion in enumerate(completions):
        if field not in fields or (answer := fields[field][index]) is None:
            raise InputError(f"the record has no field {field!r} (training.task.answer_field).")
        allowed = answer if isinstance(answer, list) else [answer]
        rewards.append(float(any(same(text_of(completion), str(each)) for each in allowed)))
    return rewards


def _formatted(pattern: re.Pattern[str], /, completions: Sequence[Any]) -> list[float]:
    return [float(bool(pattern.fullmatch(text_of(each).strip()))) for each in completions]
