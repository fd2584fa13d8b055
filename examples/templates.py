"""A model's chat template, which turns messages into its prompt."""

import json
import re
import time
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

import serrano_py as sr

Message = dict[str, str]

#: Transformers' own tag marks the assistant's words for training, and adds nothing to a prompt.
GENERATION_TAG = re.compile(r"({%[-+]?\s*)(end)?generation(\s*[-+]?%})")


class ChatTemplate:
    """A template is a stranger's program, so it runs in Jinja's sandbox.

    It is given the settings, functions and special tokens that Transformers gives it.
    """

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
        sandbox.filters["tojson"] = _to_json
        source = GENERATION_TAG.sub(lambda m: m[1] + ("endif" if m[2] else "if 1") + m[3], source)
        try:
            self.template = sandbox.from_string(source, special_tokens)
        except TemplateError as error:
            raise sr.ModelError(f"The chat template is not valid Jinja: {error}") from error

    def render(self, messages: list[Message]) -> str:
        """The prompt for the assistant's next message."""
        try:
            return self.template.render(messages=messages, add_generation_prompt=True, tools=None)
        except sr.InputError:
            raise
        except Exception as error:  # a program can fail in any way
            raise sr.ModelError(f"The chat template failed: {error}") from error


def _refuse(reason: str) -> NoReturn:
    raise sr.InputError(f"The chat template refuses these messages: {reason}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
