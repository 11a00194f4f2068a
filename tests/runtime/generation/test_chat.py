import pytest
from meshwright.api import Generator, MeshwrightError
from support.decoders import byte_tokenizer, write_json, write_script

TEMPLATE = """{{ bos_token }}
{% set state = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'tool' %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
<turn>{{ state.turns }} {{ dict(said=message.content) | tojson }}
    {% generation %}{{ message | tojson(indent=1) }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if tools is none and add_generation_prompt %}
{{ strftime_now('%Y') }} {{ mood | default('plain') }}{{ pad_token }}:
{% endif %}
"""
MESSAGES = [
    {"role": "system", "content": "<é> & 'x'"},
    {"role": "tool", "content": "unseen"},
    {"role": "user", "content": "日本"},
]


@pytest.fixture
def model(tmp_path):
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    return write_script(tmp_path / "m.onnx", [0])


@pytest.mark.parametrize("place", ["file", "config", "list"])
def test_prompts_are_those_of_transformers(model, place):
    from transformers import AutoTokenizer

    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}]
    write_json(
        model.with_name("tokenizer_config.json"),
        tokenizer_class="PreTrainedTokenizerFast",
        bos_token={"__type": "AddedToken", "content": "<s>"},
        eos_token="</s>",
        chat_template={"file": "no", "config": TEMPLATE, "list": named}[place],
    )
    if place == "file":
        model.with_name("chat_template.jinja").write_text(TEMPLATE)
    theirs = AutoTokenizer.from_pretrained(model.parent)
    with Generator(model) as generator:
        for variables in ({}, {"mood": "glad"}):
            expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True, **variables)
            assert generator.chat(MESSAGES, **variables) == expected["input_ids"]
        assert generator.chat("日本") == generator.chat(MESSAGES[2:])


def test_a_processors_template_gets_text_as_a_part(model):
    template = "{% for part in messages[0].content %}<s>{{ part.text }}{% endfor %}"
    write_json(model.with_name("chat_template.json"), chat_template=template)
    with Generator(model) as generator:
        assert generator.chat("hello") == byte_tokenizer().encode("<s>hello").ids


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "the model has no chat template"),
        ("{{ raise_exception('no system role') }}", "the chat template failed: no system role"),
        ("{% if %}", "the chat template failed"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ dict.clear(messages[0]) }}", "has no attribute 'clear'"),
        ("{{ namespace(_hidden=1) }}", "cannot have the attribute _hidden"),
    ],
)
def test_bad_templates(model, template, message):
    if template:
        model.with_name("chat_template.jinja").write_text(template)
    with Generator(model) as generator, pytest.raises(MeshwrightError, match=message):
        generator.chat("hello")
