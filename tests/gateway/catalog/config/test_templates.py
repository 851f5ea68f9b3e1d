import pytest


def test_a_name_finds_its_file_and_an_edit_to_it_applies(folder):
    folder.write("alpaca.tmpl", "\ufeffA\r\n{{.Input}}".encode())
    first = folder.model("template: {chat: alpaca}")
    assert first.spec.prompt.templates["chat"].source == "A\n{{.Input}}"
    assert not first.spec.prompt.use_tokenizer_template
    folder.write("alpaca.tmpl", "B {{.Input}}")
    second = folder.catalog.find("m")
    assert second.spec.prompt.templates["chat"].source == "B {{.Input}}"
    assert second.fingerprint != first.fingerprint


def test_a_file_named_after_the_weights_serves_a_bare_model(folder):
    assert folder.catalog.find("w").spec.prompt.use_tokenizer_template
    folder.write("w.gguf.tmpl", "{{.Input}}!")
    assert set(folder.catalog.find("w").spec.prompt.templates) == {"chat", "completion", "edit"}


def test_a_missing_file_is_reported_and_never_becomes_the_prompt(folder):
    model = folder.model("template: {chat: gone}")
    assert not model.spec.prompt.templates
    assert "template.chat is ignored: there is no file 'gone.tmpl'" in model.warnings[0]


def test_a_fault_names_the_file_and_line_that_hold_it(folder):
    folder.write("bad.tmpl", "one\n{{ nonesuch .Input }}")
    assert "bad.tmpl:2" in folder.refusal("template: {chat: bad}")
    assert "m.yaml:4" in folder.refusal("template:\n  chat: |\n    one\n    {{ end }}")
    assert "line 4" in folder.refusal("template:\n  jinja: |\n    one\n    {% endfor %}")


def test_a_trim_marker_without_its_space_is_mended_aloud(folder):
    model = folder.model("template:\n  completion: |\n    {{-.Input}}")
    assert model.spec.prompt.templates["completion"].source == "{{- .Input}}\n"
    assert "line 3: Go needs a space" in model.warnings[0]


@pytest.mark.parametrize(("kind", "variable"), [("chat_message", ".Input"), ("function", ".RoleName")])
def test_a_template_written_for_another_kind_is_set_aside_aloud(folder, kind, variable):
    model = folder.model(f"template.{kind}: '{{{{if {variable}}}}}x{{{{end}}}}'")
    assert not model.spec.prompt.templates
    assert f"template.{kind} is ignored: it reads {variable}" in model.warnings[0]
    assert kind in folder.model(f"template.{kind}: '{variable} {{{{.SystemPrompt}}}}'").spec.prompt.templates


@pytest.mark.parametrize(
    ("keys", "idle"),
    [
        ("roles: {user: 'U:'}", "roles"),
        ("system_prompt: Be brief\ntemplate: {chat: '{{.Input}}'}", "system_prompt"),
        ("template: {chat: '{{.Input}}', use_tokenizer_template: true}", "template.chat"),
        ("template: {jinja: '{{ messages }}', use_tokenizer_template: false}", "template.jinja"),
    ],
)
def test_a_key_that_the_chosen_template_cannot_use_is_reported(folder, keys, idle):
    (warning,) = folder.model(keys).warnings
    assert f"{idle} is ignored" in warning


def test_system_prompt_and_roles_reach_a_go_template(folder):
    prompt = folder.model("""\
        system_prompt: Be brief
        roles: {User: "U: "}
        template: {chat: "{{.SystemPrompt}}{{.Input}}", join_chat_messages_by_character: ""}
        """).spec.prompt
    assert (prompt.system_prompt, dict(prompt.roles)) == ("Be brief", {"user": "U: "})
    assert (prompt.HasField("join_messages_by"), prompt.join_messages_by) == (True, "")
