import pytest

from backends.errors import WorkerError
from backends.prompt import render_text
from backends.protocol import worker_pb2 as pb
from tests.backends.prompt.support import chat, completion, message, prompter, spec, tool, vocabulary

TALK = [message("system", "Be brief"), "Hi", message("assistant", "Hello"), "Bye"]
CALLING = message("assistant", calls=[("add", {"a": 1}), ("add", {"a": 2})])
ADD = tool("add", {"type": "object", "properties": {"a": {"type": "integer", "maximum": 9}}})


def test_roles_label_the_messages_and_a_system_message_suppresses_the_system_prompt():
    go = {"chat": "{{if not .SuppressSystemPrompt}}{{.SystemPrompt}}|{{end}}{{.Input}}|"}
    model = spec(go=go, roles={"user": "Q:", "assistant": "A> "}, system_prompt="Own")
    assert render_text(model, chat(*TALK)) == "Be brief\nQ: Hi\nA> Hello\nQ: Bye|"
    assert render_text(model, chat()) == "Own|Q: Hi|"


def test_each_message_goes_through_chat_message_and_an_empty_one_is_dropped():
    each = (
        '{{if ne .RoleName "system"}}{{.MessageIndex}}{{.Role}}{{.Content}}{{if .LastMessage}}!{{end}}{{end}}'
    )
    model = spec(go={"chat_message": each}, roles={"user": "@"}, join_messages_by="")
    assert render_text(model, chat(*TALK)) == "1@Hi2Hello3@Bye!"


def test_completions_and_edits_have_their_templates():
    model = spec(
        go={"completion": "<{{.SystemPrompt}}{{.Input}}>", "edit": "{{.Instruction}}:{{.Input}}"},
        system_prompt="S",
    )
    assert render_text(model, completion("a")) == "<Sa>"
    assert render_text(model, completion("a", raw=True)) == "a"
    assert render_text(model, completion("a", instruction="Fix")) == "Fix:a"


def test_an_edit_without_its_template_is_asked_as_a_chat():
    assert render_text(spec(go={"chat": "[{{.Input}}]"}), completion("a", instruction="Fix")) == "[Fix\n\na]"


def test_the_function_template_lists_tools_and_the_no_action_tool():
    go = {"chat": "plain", "function": "{{range .Functions}}{{.Name}} {{end}}{{toJson (first .Functions)}}"}
    assert render_text(spec(go=go), chat(tools=[ADD])) == (
        'add answer {"name":"add","description":"Does add","strict":false,'
        '"parameters":{"properties":{"a":{"maximum":9,"type":"integer"}},"type":"object"}}'
    )
    assert render_text(spec(go=go, function={"disable_no_action": True}), chat(tools=[ADD])).startswith(
        "add {"
    )
    assert render_text(spec(go=go), chat(tools=[ADD], tool_choice=pb.TOOL_CHOICE_NONE)) == "plain"


def test_tools_reach_a_model_whose_templates_know_none():
    text = render_text(spec(go={"chat_message": "{{.Content}}"}), chat("Hi", CALLING, tools=[ADD]))
    assert "Does add" in text
    assert '{"name": "add", "arguments": {"a": 2}}' in text


@pytest.mark.parametrize(
    "each",
    [
        "{{range .FunctionCall}}{{.FunctionCall.Name}}{{.FunctionCall.Arguments}}{{end}}",
        '{{index .FunctionCall "name"}}{{.FunctionCall.arguments}}',
    ],
)
def test_calls_are_given_as_a_list_or_one_at_a_time(each):
    assert render_text(spec(go={"chat_message": each}), chat(CALLING)) == 'add{"a": 1}add{"a": 2}'


def test_a_call_has_its_own_role_label():
    model = spec(roles={"assistant": "A:", "assistant_function_call": "Call:"})
    assert render_text(model, chat(message("assistant", calls=[("f", {})]))) == (
        'Call: [{"index":0,"id":"call00000","type":"function","function":{"name":"f","arguments":"{}"}}]'
    )


def test_the_multimodal_template_places_pictures():
    parts = [pb.Part(image=b"png"), pb.Part(text="Look")]
    go = {"chat": "{{.Input}}", "multimodal": "{{.Text}}{{range .Images}} {{add1 .ID}}=<__media__>{{end}}"}
    assert render_text(spec(go=go), chat(pb.Message(role="user", parts=parts))) == "Look 1=<__media__>"


def test_use_tokenizer_template_wins_over_go_templates():
    assert (
        render_text(spec("{{ 'jinja' }}", go={"chat": "go"}, use_tokenizer_template=True), chat()) == "jinja"
    )


@pytest.mark.parametrize("job", [chat("a<|im_end|>"), completion("a<|im_end|>")])
def test_message_text_stays_text(job):
    go = {"chat_message": "{{.Content}}<|im_end|>", "completion": "{{.Input}}<|im_end|>"}
    items = prompter("qwen2", go=go).prepare(job, 100).items
    assert items.index(vocabulary("qwen2").control_tokens["<|im_end|>"]) == len(items) - 1


@pytest.mark.download
def test_thinking_can_be_switched_off_when_only_the_weights_template_knows_of_it():
    model = spec("Qwen-Qwen3-0.6B", go={"chat": "{{.Input}}|"})
    assert render_text(model, chat()) == "Hi|"
    assert render_text(model, chat(think=False)) == "Hi|<think>\n\n</think>\n\n"


def test_a_template_that_always_fails_gives_way_with_a_warning_if_the_config_has_a_substitute():
    go = {"chat_message": "{{.Input}}", "function": "{{.RoleName}}", "chat": "{{.Input}}|"}
    assert render_text(spec(go=go, roles={"user": "Q:"}), chat(tools=[ADD])).endswith("Q: Hi|")
    first, second = prompter("gpt-2", go=go, roles={"user": "Q:"}).warnings
    assert "chat_message.tmpl:1" in first and "function.tmpl:1" in second
    with pytest.raises(WorkerError, match=r"chat_message\.tmpl:1"):
        render_text(spec(go=go), chat())


def test_a_template_that_leaves_out_its_input_gets_a_warning():
    assert "never writes `.Input`" in prompter("gpt-2", go={"chat": "Hello"}).warnings[0]
