"""A model's chat template, which turns messages into its prompt."""

import json
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

import serrano_py as sr

Message = dict[str, str]


class GenerationTag(Extension):
    """Transformers' own tag marks the assistant's words for training, and adds nothing to them."""

    tags: ClassVar[set[str]] = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class ChatTemplate:
    """A template is a stranger's program, so it runs in Jinja's sandbox.

    It is given the settings, functions and special tokens that Transformers gives it.
    """

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[GenerationTag, "jinja2.ext.loopcontrols"],
        )
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": _now}
        sandbox.filters["tojson"] = _to_json
        try:
            self.template = sandbox.from_string(source, special_tokens)
        except TemplateError as error:
            raise sr.ModelError(f"The chat template is not valid Jinja: {error}") from error
        tree = sandbox.parse(source)
        self.literals = [node.data for node in tree.find_all(nodes.TemplateData)]
        self.literals += [str(node.value) for node in tree.find_all(nodes.Const)]

    def mentions(self, text: str) -> bool:
        return any(text in literal for literal in self.literals)

    def render(self, messages: list[Message]) -> str:
        """The prompt for the assistant's next message."""
        try:
            return self.template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None
            )
        except sr.InputError:
            raise
        except Exception as error:  # a program can fail in any way
            raise sr.ModelError(f"The chat template failed: {error}") from error


def _refuse(reason: str) -> NoReturn:
    raise sr.InputError(f"The chat template refuses these messages: {reason}")


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
