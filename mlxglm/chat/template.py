"""A checkpoint's or a user's own jinja chat template, run in a sandbox."""

import json
import re
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mlxglm.chat.messages import Json
from mlxglm.chat.renderer import Options
from mlxglm.chat.vocabulary import Vocabulary
from mlxglm.errors import CheckpointError, RequestError


class Template:
    """Renders as transformers does, but tells the template's special tokens from a client's.

    Wherever a client's text could begin a special token, even together with the text after it, a mark goes behind
    the first character. Every special token that is whole in the output is then the template's, and the marks are
    taken out again. The mark is a random run of digits, which passes through `tojson`, `trim` and `lower`.
    """

    def __init__(self, source: str, name: str, vocabulary: Vocabulary, variables: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": lambda layout: datetime.now().strftime(layout)}
        try:
            self._template = environment.from_string(source, globals={**variables, **helpers})
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(
                f"The chat template in {name} is broken at line {error.lineno}: {error.message} "
                "Fix it, or name another with --chat-template."
            ) from None
        self._vocabulary = vocabulary
        self._mark = f"{secrets.randbits(80):025d}"
        self._opening = _opening_pattern(vocabulary.special_ids)

    def render_pieces(self, messages: Sequence[Json], functions: Sequence[Json], options: Options) -> Iterator[str]:
        variables = {key: value for key, value in asdict(options).items() if value is not None}
        tools = [{"type": "function", "function": function} for function in functions] or None
        try:
            text = self._template.render(self._marked({**variables, "messages": messages, "tools": tools}))
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RequestError(f"The chat template cannot render this request: {error}", "messages") from None
        for piece in self._vocabulary.split(text):
            yield piece.replace(self._mark, "") if self._mark in piece else piece

    def _marked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._opening.sub(lambda match: match[0] + self._mark, value)
        if isinstance(value, Mapping):
            return {self._marked(key): self._marked(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._marked(item) for item in value]
        return value


def _opening_pattern(specials: Collection[str]) -> re.Pattern[str]:
    """Matches a special token's first character, where the rest follows or a template may join it on."""
    starts = sorted({special[:2] for special in specials})
    return re.compile("|".join(rf"{re.escape(start[0])}(?={re.escape(start[1:])}|[\s<]|\Z)" for start in starts))


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """The `tojson` filter as transformers defines it. jinja's own sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
