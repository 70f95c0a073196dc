"""Chooses the Stage for an object, draws its delay, and renders its templates, by KWOK's rules. No I/O."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from random import Random
from typing import Any

from meganode.fleet.kwok.messages import Answer, Question, Reply, Request
from meganode.fleet.kwok.worker import functions
from meganode.fleet.kwok.worker.queries import Subject, compile_cel, compile_jq
from meganode.fleet.kwok.worker.templates import Template
from meganode.fleet.markers import parse_delay_s
from meganode.fleet.stage import Delay, MatchExpression, Source, Stage, StageError
from meganode.kube.files import documents, yaml_reader

_TEMPLATES_MAX = 1024
_PROBLEM_CHARACTERS_MAX = 1000


def reply_to(request: Request, begin: Callable[[str], None] = lambda name: None) -> Reply:
    """`begin` is called with a Stage's name before each piece of work on it."""
    refused: dict[str, str] = {}
    for stage in request.stages:
        with _working_on(stage, begin, refused):
            _compile(stage)
    usable = {stage.name: stage for stage in request.stages if stage.name not in refused}
    return Reply([_answer(request, question, usable, begin) for question in request.questions], refused)


@contextmanager
def _working_on(stage: Stage, begin: Callable[[str], None], problems: dict[str, str]) -> Iterator[None]:
    begin(stage.name)
    try:
        yield
    except StageError as error:
        problems[stage.name] = str(error)[:_PROBLEM_CHARACTERS_MAX]
    except RecursionError:
        problems[stage.name] = "a template or a value is nested too deeply"


def _compile(stage: Stage) -> None:
    spec, delay = stage.spec, stage.spec.delay or Delay()
    for expression in spec.selector.match_expressions if spec.selector else ():
        if expression.requirement:
            compile_jq(expression.requirement.key)
        elif expression.cel:
            compile_cel(expression.cel.expression)
    for source in filter(None, (spec.weight_from, delay.duration_from, delay.jitter_duration_from)):
        if source.cel:
            compile_cel(source.cel.expression)
        elif source.query:
            compile_jq(source.query)
    for part in stage.templates:
        _template(part.template)


@lru_cache(_TEMPLATES_MAX)
def _template(text: str) -> Template:
    return Template(text, functions.NAMES)


def _answer(
    request: Request, question: Question, usable: dict[str, Stage], begin: Callable[[str], None]
) -> Answer:
    subject, answer = Subject(bytes(question.document).decode()), Answer()
    weights: dict[str, int | None] = {}
    for stage in [usable[name] for name in question.stages if name in usable]:
        with _working_on(stage, begin, answer.problems):
            if _selects(stage, subject):
                weights[stage.name] = _weight(stage, subject)
    if not weights:
        return answer
    stage = usable[_chosen(weights, Random(f"{question.seed} {list(weights)}"))]
    answer.stage, random = stage.name, Random(f"{question.seed} {stage.name}")
    with _working_on(stage, begin, answer.problems):
        answer.delay_s = max(0.0, _delay_s(stage.spec.delay or Delay(), subject, request.now, random))
        if not answer.delay_s if question.render is None else question.render:
            available = functions.functions_for(question.addresses, request.now, request.started, random)
            answer.rendered = [_rendered(part.template, subject, available) for part in stage.templates]
    return answer


def _selects(stage: Stage, subject: Subject) -> bool:
    selector, metadata = stage.spec.selector, subject.document["metadata"]
    return (
        selector is not None
        and selector.match_labels.items() <= (metadata.get("labels") or {}).items()
        and selector.match_annotations.items() <= (metadata.get("annotations") or {}).items()
        and all(_holds(expression, subject) for expression in selector.match_expressions)
    )


def _holds(expression: MatchExpression, subject: Subject) -> bool:
    if wanted := expression.requirement:
        found = subject.jq(wanted.key)
        if wanted.values:
            texts = [functions.text_of(each) for each in found if isinstance(each, str | int)]
            found = [text for text in texts if text in wanted.values]
        return bool(found) == (wanted.operator in ("In", "Exists"))
    assert expression.cel is not None  # `parse_stage` has seen to it.
    if not isinstance(result := subject.cel(expression.cel.expression), bool):
        raise StageError(f"the cel expression {expression.cel.expression!r} gave no bool")
    return result


def _value(source: Source | None, subject: Subject) -> Any:
    if source and source.cel:
        return subject.cel(source.cel.expression)
    return next(iter(subject.jq(source.query)), None) if source and source.query else None


def _weight(stage: Stage, subject: Subject) -> int | None:
    """None if the object gives one that is no number."""
    value = _value(stage.spec.weight_from, subject)
    if not isinstance(value, str | int | float):
        return stage.spec.weight
    try:
        return min(int(value, 0) if isinstance(value, str) else int(value), 1 << 63)
    except (ValueError, OverflowError):
        return None


def _chosen(weights: dict[str, int | None], random: Random) -> str:
    if positive := {name: weight for name, weight in weights.items() if weight and weight > 0}:
        return random.choices(list(positive), list(positive.values()))[0]
    return random.choice([name for name, weight in weights.items() if weight == 0] or list(weights))


def _delay_s(delay: Delay, subject: Subject, now: float, random: Random) -> float:
    """The jitter is the upper bound, and wins if it is below the duration."""
    low_s = _seconds(delay.duration_from, delay.duration_milliseconds, subject, now)
    high_s = _seconds(delay.jitter_duration_from, delay.jitter_duration_milliseconds, subject, now)
    fraction = random.random()
    if low_s is None or high_s is None:
        return low_s or 0.0
    return min(high_s, low_s + fraction * (high_s - low_s)) if high_s > low_s else high_s


def _seconds(source: Source | None, default_ms: int | None, subject: Subject, now: float) -> float | None:
    match value := _value(source, subject):
        case "":
            return None
        case timedelta():
            return value.total_seconds()
        case int() | float() if source and source.cel:
            return value / 1e9
        case str() if (seconds := parse_delay_s(value, now)) is not None:
            return seconds
    return None if default_ms is None else default_ms / 1000


def _rendered(template: str, subject: Subject, available: dict[str, Callable[..., Any]]) -> Any:
    text = _template(template).render(json.loads(subject.text, parse_int=functions.Number), available)
    try:
        return next(iter(yaml_reader.load_all(text, documents.DEPTH_MAX)), None)
    except (yaml_reader.YamlError, UnicodeError) as error:
        raise StageError(f"a template gave no valid YAML: {error}") from None
