import pytest
from templates import ChatTemplate

import serrano_py as sr

MESSAGES = [{"role": "user", "content": "<é>"}]


def test_a_template_has_what_transformers_gives_it():
    source = """\
  {% for m in messages %}
{{ bos_token }}{% generation %}{{ m.content | tojson }}{% endgeneration %}{% break %}
  {% endfor %}
{{ strftime_now('%%') if add_generation_prompt }}"""
    assert ChatTemplate(source, {"bos_token": "^"}).render(MESSAGES * 2) == '^"<é>"%'


@pytest.mark.parametrize(
    ("source", "prompt"),
    [
        ("{{ tools is none }} {{ documents is none }}", "True True"),
        ("{{ [1, 2] | tojson(false, none, (';', ':')) }}", "[1;2]"),
        ("{{ strftime_now('%f%z') | length }}", "6"),
        ("{{ '{% generation %}' }}", "{% generation %}"),
        ("{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}", "21"),
    ],
)
def test_a_template_renders_as_in_transformers(source, prompt):
    assert ChatTemplate(source, {}).render(MESSAGES) == prompt


@pytest.mark.parametrize(
    ("source", "error", "reason"),
    [
        ("{{ raise_exception('Take turns.') }}", sr.InputError, "Take turns"),
        ("{{ messages.__class__.__name__ }}", sr.ModelError, "unsafe"),
        ("{{ messages.pop() }}", sr.ModelError, "unsafe"),
        ("{% if", sr.ModelError, "not valid Jinja"),
    ],
)
def test_a_template_may_refuse_and_stays_in_its_sandbox(source, error, reason):
    with pytest.raises(error, match=reason):
        ChatTemplate(source, {}).render(MESSAGES)
