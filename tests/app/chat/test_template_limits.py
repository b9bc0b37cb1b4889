"""Chat templates that do not parse, and variables that would make one run on and on."""

from functools import partial

import pytest
from click.testing import CliRunner

from app.chat.chat_template import _probed
from app.cli.main import main
from engine.errors import ConfigError, RequestError
from tests.support.chats import QUESTION, Chats, chat_format
from tests.support.folders import LLAMA, folder_of, refusal
from tests.support.templates import template

PLAIN = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
BROKEN = "{% for m in messages %}\n{{ m.content }}\n{% endif %}"


def test_a_dry_run_names_the_line_of_the_models_template_or_the_given_one(tmp_path):
    model, given = folder_of(tmp_path / "model", LLAMA), tmp_path / "given.jinja"
    given_one = partial(
        CliRunner().invoke, main, ["serve", model, "--dry-run", "--chat-template", str(given)]
    )
    given.write_text(BROKEN, "utf-16")
    assert "chat_template does not parse at line 3, '{% endif %}'" in given_one().stderr
    (tmp_path / "model" / "chat_template.jinja").write_text(BROKEN)
    assert "The model's default chat template does not parse at line 3" in refusal(model)
    given.write_text(PLAIN)
    assert given_one().exit_code == 0


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("a\n{{ messages | no_such }}", "line 2.*no_such"),
        ("{% if messages %}", "line 1.*endif"),
        ("{% break %}", "outside loop"),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "nested too deeply"),
        ({"default": PLAIN, "tool_use": BROKEN}, "tool_use.*line 3"),
    ],
    ids=range(5),
)
def test_every_way_not_to_parse_is_refused(source, cause):
    with pytest.raises(ConfigError, match=cause):
        chat_format(source)


def test_no_chat_waits_for_a_template_that_was_probed():
    chats = Chats(template("qwen3") + "{# not yet probed #}")
    chats.format.probe()
    probes = _probed.cache_info().misses
    chats.prepare()
    chats.prepare(tools=[{"function": {"name": "f"}}])
    assert _probed.cache_info().misses == probes
    chat_format(None).probe()


@pytest.mark.parametrize(
    ("source", "variables", "cause"),
    [
        (PLAIN, {"eos_token": "x" * 50_000}, "characters"),
        ("{% for _ in range(n) %}{% for _ in range(n) %}{% endfor %}{% endfor %}", {"n": 99_999}, "runs for"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(n) }}", {"n": 60}, "runs for"),
        ("{% macro f(n) %}{{ f(n - 1) if n }}{% endmacro %}{{ f(n) }}", {"n": -1}, "recursion"),
        ("{{ range(3) }}", {"range": 1}, "not callable"),
        (PLAIN, {"self": 1}, "self"),
    ],
)
def test_variables_cannot_make_a_template_run_without_bound(source, variables, cause, monkeypatch):
    chats = Chats(source)
    chats.format.probe()
    monkeypatch.setattr("app.chat.template_runner.RENDER_SECONDS", 0.1 if cause == "runs for" else 60)
    with pytest.raises(RequestError, match=cause) as refused:
        chats.prepare(QUESTION * 1000, chat_template_kwargs=variables)
    assert refused.value.status == 400
