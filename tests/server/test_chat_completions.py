"""`/v1/chat/completions` through the official client: reasoning, tool calls and schemas in each family's format."""

import json
from contextlib import ExitStack
from typing import Literal

import openai
import pydantic
import pytest

from support.reciter import END, ids, write_reciter
from support.server import serving

FIRST, SECOND = '{"city": "Zürich}"}', '{"city": "Rome"}'
# For each family: what its template has, and how its model says "Sunny." and calls the tool.
FAMILIES = {
    "qwen": (
        'tools <tool_call> "arguments" <think>',
        "<think>\nHm.\n</think>\n\nSunny.",
        "<think>Hm.</think>"
        + "\n".join(f'<tool_call>\n{{"name": "weather", "arguments": {a}}}\n</tool_call>' for a in (FIRST, SECOND)),
    ),
    "llama": ('tools <|start_header_id|> "parameters"', "Sunny.", f'{{"name": "weather", "parameters": {FIRST}}}'),
    "old mistral": (
        "tools [TOOL_CALLS]",
        "Sunny.",
        f'[TOOL_CALLS][{{"name": "weather", "arguments": {FIRST}}}, {{"name": "weather", "arguments": {SECOND}}}]',
    ),
    "mistral": (
        "tools [TOOL_CALLS] [ARGS] [THINK]",
        "[THINK]Hm.[/THINK]Sunny.",
        f"[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{FIRST}[TOOL_CALLS]weather[ARGS]{SECOND}",
    ),
    "gpt-oss": (
        "tools <|channel|> <|message|>",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Sunny.",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.weather "
        f"<|constrain|>json<|message|>{FIRST}",
    ),
}
# The prompt's length picks the answer.
SAYS, CALLS, IS_AT_A_LOSS = ([{"role": "user", "content": "x" * length}] for length in (1, 200, 600))


class Place(pydantic.BaseModel):
    city: Literal["Zürich}", "Rome"]


class Report(pydantic.BaseModel):
    place: Place
    degrees: int = pydantic.Field(ge=-9, le=40)
    note: str = pydantic.Field(max_length=5)


def tool(name="weather", **more):
    schema = Place.model_json_schema() | {"additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": schema, **more}}


def connect(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0).chat.completions


@pytest.fixture(scope="module")
def families(cli, tmp_path_factory):
    """`families(name)` is the client of that family's server."""
    clients = {}
    with ExitStack() as servers:

        def client(name):
            if name not in clients:
                signs, says, calls = FAMILIES[name]
                files = {"chat_template.jinja": f"{{# {signs} #}}{{{{ messages[-1].content }}}}"}
                folder = write_reciter(tmp_path_factory.mktemp("family"), {1: ids(says), 200: ids(calls)}, files)
                clients[name] = connect(servers.enter_context(serving(cli, folder, "--served-model-name", "m")))
            return clients[name]

        yield client


def ask(client, messages, **fields):
    """The choice, after checking that the client makes the same of its stream."""
    fields = {"model": "m", "messages": messages, "seed": 1, "max_tokens": 199} | fields
    (whole,) = client.create(**fields).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.create(**fields, stream=True):
        state.handle_chunk(chunk)
    (streamed,) = state.current_completion_snapshot.choices
    assert summary(streamed) == summary(whole)
    assert streamed.logprobs == whole.logprobs
    return whole


def summary(choice):
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
    return getattr(choice.message, "reasoning_content", None), choice.message.content or "", calls, choice.finish_reason


@pytest.mark.parametrize("family", FAMILIES)
def test_reasoning_and_calls(families, family):
    client, (_, says, calls) = families(family), FAMILIES[family]
    thought = "Hm." if "Hm." in says else None
    expected = [("weather", arguments) for arguments in (FIRST, SECOND) if arguments in calls]
    # A grammar must allow the model's own way to say it.
    for fields in ({"tools": [tool()]}, {"tools": [tool("other"), tool(strict=True)]}):
        assert summary(ask(client, SAYS, **fields)) == (thought, "Sunny.", [], "stop")
        assert summary(ask(client, CALLS, **fields)) == (thought, "", expected, "tool_calls")
    assert summary(ask(client, CALLS, tools=[tool()], tool_choice="required"))[2] == expected
    assert summary(ask(client, CALLS, tools=[tool()], parallel_tool_calls=False))[2:] == (expected[:1], "tool_calls")
    assert not ask(client, CALLS, tools=[tool()], tool_choice="none").message.tool_calls


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_at_a_loss_is_held_to_the_grammar(families, family):
    """It wants only to end, so all that the grammar allows is equally likely."""
    client = families(family)
    # Random reasoning would go on for long.
    bias = {str(token): 9 for token in ids("</think><|end|>")} | {str(ids("[")[0]): -9 * (family == "mistral")}
    named = {"type": "function", "function": {"name": "other"}}
    for seed in range(3):
        fields = {"seed": seed, "logit_bias": bias}
        (call,) = ask(
            client, IS_AT_A_LOSS, tools=[tool(), tool("other")], tool_choice=named, **fields
        ).message.tool_calls
        assert call.function.name == "other"
        Place.model_validate_json(call.function.arguments)
        report = client.parse(model="m", messages=IS_AT_A_LOSS, response_format=Report, max_tokens=400, **fields)
        assert isinstance(report.choices[0].message.parsed, Report)


def test_stop_strings_parts_and_log_probabilities(families):
    parts = [{"role": "developer", "content": [{"type": "text", "text": "x"}]}]
    choice = ask(families("qwen"), parts, stop=["m", "nn"], logprobs=True, top_logprobs=2)
    assert summary(choice) == ("Hm.", "Su", [], "stop")
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content) == b"<think>\nHm.\n</think>\n\nSunn"
    assert all(len(e.top_logprobs) == 2 and e.top_logprobs[0].token == e.token for e in choice.logprobs.content)
    assert summary(ask(families("qwen"), SAYS, max_completion_tokens=4)) == ("Hm", "", [], "length")


def schema(**keywords):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": keywords}}}


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"messages": []}, "messages", "empty"),
        ({"messages": [{"role": "end|>", "content": "x"}]}, "messages", "is not one of"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages", "the model takes text"),
        ({"tools": [tool("a b")]}, "tools", "letters"),
        ({"tools": [tool()], "tool_choice": {"function": {"name": "f"}}}, "tool_choice", "not one of the tools"),
        ({"messages": [{"role": "assistant", "content": "x", "prefix": True}]}, "messages", "cannot be continued"),
        ({"tools": [tool()["function"]]}, "tools", "each must be"),
        ({"tools": [tool(strict="true")]}, "tools", "true or false"),
        ({"tools": [tool(parameters={"propertyNames": {}}) | {"strict": True}]}, "tools", "propertyNames"),
        ({"max_tokens": 0}, "max_tokens", "a whole number of 1 or more"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"reasoning_effort": "high"}, "reasoning_effort", "no such setting"),
        ({"web_search_options": {}}, "web_search_options", "not supported"),
        (schema(type="array", uniqueItems=True), "response_format", "uniqueItems"),
        (schema(**{"$ref": "#/absent"}), "response_format", "absent"),
        (schema(name="s", description="", schema={"type": "null"}), "response_format", "nothing around it"),
        (schema(**{"$ref": "#"}), "response_format", "back to itself"),
        # In one of the two, the quotation's limit falls within a character.
        (schema(type="string", minLength="é" * 80), "response_format", "minLength"),
        (schema(type="string", minLength="a" + "é" * 80), "response_format", "minLength"),
        (schema(city="string"), "response_format", "none of type"),
        ({"response_format": {"type": "json_object", "json_schema": {}}}, "response_format", "the type json_schema"),
        ({"response_format": {"type": "text", "schema": {}}}, "response_format", "the type json_schema"),
        (schema(enum=list(range(30_000))), "response_format", "the limit is 131072"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_honoured_is_refused(families, fields, param, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        families("qwen").create(model="m", messages=SAYS, extra_body=fields)
    assert refusal.value.param == param


def test_a_schema_that_nothing_can_start_is_refused(families):
    with pytest.raises(openai.BadRequestError, match="back to itself"):
        families("llama").create(model="m", messages=SAYS, **schema(**{"$ref": "#"}))


def test_a_dead_end_within_an_answer_is_the_schema_s_fault(families):
    loop = {"$ref": "#/$defs/loop"}
    fields = schema(type="object", properties={"a": loop}, required=["a"], **{"$defs": {"loop": loop}})
    with pytest.raises(openai.BadRequestError, match="back to itself") as refusal:
        families("llama").create(model="m", messages=SAYS, **fields)
    assert refusal.value.param == "response_format"


def test_a_schema_s_counts_may_be_floats(families):
    fields = schema(type="array", items={"const": 7}, minItems=2.0, maxItems=2.0)
    assert json.loads(ask(families("llama"), IS_AT_A_LOSS, **fields).message.content) == [7, 7]


def test_tools_for_a_template_that_knows_none(cli, tmp_path):
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": SECOND}}
    results = [{"role": "tool", "tool_call_id": "1", "content": text} for text in "ab"]
    messages = [*SAYS, {"role": "assistant", "content": None, "tool_calls": [call]}, *results]
    folder = write_reciter(tmp_path, {1: [END]}, {"chat_template.jinja": template})
    text = json.loads(cli.run("render", folder, stdin=json.dumps({"messages": messages, "tools": [tool()]})).stdout)[
        "text"
    ]
    assert text.startswith('[user]You can call these functions:\n{"name":"weather"')
    assert text.endswith(
        'x[assistant]<tool_call>\n{"name": "weather", "arguments": {"city":"Rome"}}\n</tool_call>'
        "[user]<tool_response>\na\n</tool_response>\n<tool_response>\nb\n</tool_response>"
    )


@pytest.mark.slow
def test_the_demo_model_chats_streams_calls_and_follows_a_schema(cli, demo_model):
    class Capital(pydantic.BaseModel):
        capital: Literal["Berlin", "Paris", "Rome"]

    question = [{"role": "user", "content": "What is the capital of France?"}]
    with serving(cli, demo_model, "--batch", 1, "--context", 256, "--prefill-chunk", 8) as server:
        client, fields = connect(server), {"model": demo_model.name, "temperature": 0}
        assert "Paris" in ask(client, question, max_tokens=8, **fields).message.content
        parsed = client.parse(messages=question, response_format=Capital, **fields).choices[0].message.parsed
        assert parsed.capital == "Paris"
        weather = [{"role": "user", "content": "How is the weather in Rome?"}]
        named = {"type": "function", "function": {"name": "weather"}}
        (choice,) = client.create(messages=weather, tools=[tool()], tool_choice=named, **fields).choices
        # The server answers for the call's form. This model was not trained on tools: in transformers it gives the
        # first city 57% and the right one 39%, so rounding may decide.
        assert summary(choice)[2:] in [([("weather", arguments)], "tool_calls") for arguments in (FIRST, SECOND)]
