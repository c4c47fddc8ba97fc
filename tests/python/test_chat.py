"""Chat templates, in each form that a checkpoint may keep them."""

import json

import pytest

import tinyfuse
from tinyfuse._chat import ChatTemplate

MESSAGES = [{"role": "user", "content": "{{ 1 + 1 }} <é>"}]
TEMPLATE = "{{ bos_token }}{{ messages[0].content }}{% if add_generation_prompt %}!{% endif %}"


def apply(config=None, file=None, messages=MESSAGES):
    files = {
        "tokenizer_config.json": config
        if isinstance(config, bytes)
        else json.dumps(config or {}).encode()
    }
    files["chat_template.jinja"] = file and file.encode()
    return ChatTemplate(files.get).apply(messages)


@pytest.mark.parametrize(
    ("config", "file"),
    [
        ({"chat_template": TEMPLATE, "bos_token": "<s>"}, None),
        ({"chat_template": "old", "bos_token": {"content": "<s>"}}, "\ufeff" + TEMPLATE + "\r\n"),
        (
            {
                "chat_template": [{"name": "tools"}, {"name": "default", "template": TEMPLATE}],
                "bos_token": "<s>",
            },
            None,
        ),
    ],
)
def test_a_message_stays_text(config, file):
    assert apply(config, file) == "<s>{{ 1 + 1 }} <é>!"


def test_what_templates_expect_to_find():
    template = """{% for message in messages %}
        {% generation %}{{ message.content | tojson }}{% endgeneration %}
        {% break %}
    {% endfor %}{{ strftime_now("%%") }}"""
    assert apply(file=template) == '"{{ 1 + 1 }} <é>"%'


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "has no chat template"),
        ({"config": b"{"}, "tokenizer_config.json: it is not JSON"),
        ({"file": "{% if %}"}, "cannot be read"),
        ({"file": "{{ raise_exception('roles must alternate') }}"}, "roles must alternate"),
        ({"file": "{{ messages.__class__.__mro__ }}"}, "unsafe"),
        ({"file": "{{ raise_exception.__globals__.keys() }}"}, "unsafe"),
        ({"file": "{{ messages.append(1) }}"}, "unsafe"),
        ({"file": TEMPLATE, "messages": "hello"}, "must be a list"),
        ({"file": TEMPLATE, "messages": [{"role": "user"}]}, 'has no "content"'),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(tinyfuse.Error, match=message):
        apply(**arguments)
