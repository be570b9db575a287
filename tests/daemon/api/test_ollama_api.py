"""Ollama's API through its official Python client, and what other apps read from it."""

import json
import math
import re
from datetime import UTC, datetime, timedelta

import numpy as np
import ollama
import pytest

from support.daemons import PLAIN_HTTP, eventually, logged
from support.images import chat_part, encoded, noise
from support.ollama_daemon import CONTEXT, WEATHER, configured, serving_for_ollama
from support.poolers import reference_of
from support.scripted import call, script
from treadle.daemon.api.ollama.params import keep_alive
from treadle.daemon.errors import RequestError
from treadle.daemon.http.body import Body, JsonGauge

GREEDY = {"temperature": 0, "num_predict": 8}
TWO_CALLS = call("weather", city="Oslo\n") + call("weather", city="Lima")
streamed_or_not = pytest.mark.parametrize("stream", [True, False])


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny):
    with serving_for_ollama(tmp_path_factory.mktemp("models"), tiny) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def client(server):
    return ollama.Client(server.url, **PLAIN_HTTP)


def user(text, **fields):
    return {"role": "user", "content": text} | fields


def post(server, route, status=200, **body):
    response = server.http.post(f"/api/{route}", json={"model": "actor", "stream": False} | body)
    assert response.status_code == status, response.text
    return response.json() if status == 200 else response.json()["error"]


def prompt_of(server, route="chat", **body):
    """What the model was given."""
    body = {"model": "actor", "options": {"num_predict": 1}} | body
    response = server.http.post(f"/api/{route}", json=body)
    assert response.status_code == 200, response.text
    request = response.headers["x-request-id"]
    return eventually(lambda: logged(server.home, "request", request=request))[0]["prompts"][0]


def chat(client, reply, stream, **fields):
    """The pieces of a scripted reply."""
    answer = client.chat("actor", [user(script(reply))], stream=stream, **fields)
    return list(answer) if stream else [answer]


def running(client, name):
    return next((each for each in client.ps().models if each.model == f"{name}:latest"), None)


def listed(server):
    return {each["model"]: each for each in server.http.get("/api/tags").json()["models"]}


@streamed_or_not
def test_thinking_text_and_whole_calls_arrive_apart(client, stream):
    parts = chat(client, f"<think>Hm, é.</think>Looking.{TWO_CALLS}", stream, tools=[WEATHER])
    messages, last = [each.message for each in parts], parts[-1]
    assert "".join(each.thinking or "" for each in messages) == "Hm, é."
    assert "".join(each.content for each in messages) == "Looking."
    calls = [it.function for each in messages for it in each.tool_calls or ()]
    assert [(each.name, each.arguments) for each in calls] == [
        ("weather", {"city": "Oslo\n"}),
        ("weather", {"city": "Lima"}),
    ]
    assert [each.done for each in parts] == [False] * (len(parts) - 1) + [True]
    assert (last.done_reason, last.model, len(parts) > 5) == ("stop", "actor", stream)


@streamed_or_not
def test_a_call_that_is_cut_off_is_left_out(client, stream):
    whole = chat(client, TWO_CALLS, False, tools=[WEATHER])[0].eval_count
    parts = chat(client, TWO_CALLS, stream, tools=[WEATHER], options={"num_predict": whole - 8})
    calls = [it.function.arguments for each in parts for it in each.message.tool_calls or ()]
    assert (calls, parts[-1].done_reason) == ([{"city": "Oslo\n"}], "length")


def test_a_chat_gives_what_openais_route_gives(server, client):
    messages = [{"role": "system", "content": "Be brief."}, user("Name a fruit.")]
    sampling = {"seed": 3, "temperature": 1.5, "top_p": 0.9, "presence_penalty": 1}
    extra = {"top_k": 40, "min_p": 0.01, "repeat_penalty": 1.3}
    scores = {"logprobs": True, "top_logprobs": 2}
    theirs = server.chat(messages=messages, **sampling, **scores, extra_body=extra)
    options = sampling | extra | {"num_predict": 12}
    ours = client.chat("actor:latest", messages, options=options, **scores)
    assert ours.message.content == theirs.choices[0].message.content
    counts = theirs.usage.prompt_tokens, theirs.usage.completion_tokens
    assert (ours.prompt_eval_count, ours.eval_count) == counts
    pieces = client.chat("actor", messages, options=options, stream=True, **scores)
    for found in (ours.logprobs, [it for each in pieces for it in each.logprobs or ()]):
        for one, other in zip(found, theirs.choices[0].logprobs.content, strict=True):
            assert (one.token, len(one.top_logprobs)) == (other.token, 2)
            assert one.logprob == pytest.approx(other.logprob, abs=1e-3)


def test_a_stream_is_whole_json_lines_with_heartbeats_while_the_model_loads(server):
    post(server, "generate", model="plain", keep_alive=0)
    body = json.dumps({"model": "plain", "messages": [user("Hi")], "options": GREEDY})
    form = {"Content-Type": "application/x-www-form-urlencoded"}  # What `curl -d` sends.
    with server.http.stream("POST", "/api/chat", content=body, headers=form) as response:
        assert response.headers["Content-Type"] == "application/x-ndjson"
        writes = list(response.iter_raw())
    assert all(each.endswith(b"\n") for each in writes)
    *lines, last = map(json.loads, b"".join(writes).splitlines())
    assert lines[0]["message"] == last["message"] == {"role": "assistant", "content": ""}
    assert all(datetime.fromisoformat(each["created_at"]).tzinfo for each in lines)
    spans = [last[f"{name}_duration"] for name in ("load", "prompt_eval", "eval")]
    assert all(type(each) is int and each > 0 for each in spans)
    assert sum(spans) == pytest.approx(last["total_duration"], abs=1e6)


def test_a_failure_in_a_stream_is_its_last_line(server, client):
    post(server, "generate", model="plain", keep_alive=0)
    with pytest.raises(ollama.ResponseError, match="does not support thinking") as raised:
        list(client.chat("plain", [user("Hi")], think=True, stream=True))
    assert raised.value.status_code == -1  # The client's mark of an error after the status.
    assert "does not support thinking" in post(
        server, "generate", 400, model="plain", prompt="Hi", think="high"
    )
    assert post(server, "generate", model="plain", prompt="Hi", think=False, options=GREEDY)["done"]


def test_a_history_that_does_not_fit_is_an_error_and_not_cut(server):
    messages = [user("~" * CONTEXT), {"role": "assistant", "content": "So."}, user("Hi")]
    error = post(server, "chat", 400, messages=messages, truncate=True, stream=True)
    assert f"{CONTEXT} tokens" in error
    small = {"num_ctx": 8, "num_predict": 1}
    assert "~" * 99 in prompt_of(server, messages=[user("~" * 99), *messages[1:]], options=small)


@pytest.mark.parametrize(
    ("labels", "order"),
    [
        ([{}, {}, {}], "123"),
        ([{"tool_name": "time"}, {"tool_name": "weather"}, {"tool_name": "weather"}], "231"),
        ([{"tool_call_id": "c"}, {"tool_call_id": "b"}, {"tool_name": "weather"}], "321"),
    ],
)
def test_results_find_their_calls_by_id_name_or_place(server, labels, order):
    calls = [
        {"function": {"name": name, "arguments": {}}} | ({"id": key} if key else {})
        for key, name in ((None, "weather"), ("b", "weather"), ("c", "time"))
    ]
    results = [{"role": "tool", "content": f"r{at}"} | it for at, it in enumerate(labels, 1)]
    turn = {"role": "assistant", "thinking": "Hm.", "tool_calls": calls}
    prompt = prompt_of(server, messages=[user("Hi"), turn, *results], tools=[WEATHER])
    assert "".join(re.findall(r"tool\nr(\d)", prompt)) == order
    assert "<think>Hm.</think>" in prompt


def test_raycasts_tools_are_taken_or_skipped(server):
    local = {"type": "local_tool", "function": {"name": "clock", "parameters": {}}}
    tools = [{"type": "remote_tool", "name": "web_search"}, local]
    prompt = prompt_of(server, messages=[user("Hi")], tools=tools)
    assert ("clock" in prompt, "web_search" in prompt) == (True, False)


def test_think_turns_reasoning_off_and_a_last_reply_is_continued(server):
    assert prompt_of(server, messages=[user("Hi")]).endswith("assistant\n")
    assert prompt_of(server, messages=[user("Hi")], think=False).endswith("<think></think>")
    begun = [user("Hi"), {"role": "Assistant", "content": "Well"}]
    assert prompt_of(server, messages=begun).endswith("</think>Well")


def test_a_format_shapes_the_reply(server, client):
    schema, options = {"enum": [{"fruit": "fig"}]}, {"num_predict": 99, "seed": 1}
    reply = client.chat("actor", [user("Hi")], format=schema, think=False, options=options)
    assert json.loads(reply.message.content) == {"fruit": "fig"}
    for raw in (True, False):
        reply = client.generate("actor", "Hi", format="json", raw=raw, think=False, options=GREEDY)
        assert reply.response.startswith("{")


def test_what_go_and_other_clients_send_for_nothing_changes_nothing(server):
    blank = {"system": "", "suffix": "", "template": "", "format": "", "context": [], "think": None}
    options = {"num_predict": 8.0, "seed": -1, "stop": None, "num_gpu": 1, "mirostat": 0, "new": 1}
    options |= {"repeat_penalty": 9, "repeat_last_n": 0, "typical_p": 1.0, "top_k": 40.0}
    reply = post(server, "generate", prompt="Hi", options=GREEDY | options, **blank)
    assert reply["response"] == post(server, "generate", prompt="Hi", options=GREEDY)["response"]


def test_the_options_that_apps_copy_from_ollamas_manual_are_accepted(server):
    def response(**options):
        return post(server, "generate", prompt="Hi", options=GREEDY | options)["response"]

    copied = {"num_keep": 5, "typical_p": 0.7, "repeat_last_n": 33, "tfs_z": 0.5, "mirostat": 1}
    assert response(repeat_penalty=9, **copied) == response(repeat_penalty=9) != response()


@streamed_or_not
def test_generate_applies_the_template_and_stops(client, stream):
    prompt, options = script("<think>Hm.</think>Figs. END more"), {"stop": [" END"]}
    reply = client.generate("actor", prompt, options=options | {"num_predict": -2}, stream=stream)
    parts = list(reply) if stream else [reply]
    assert "".join(each.thinking or "" for each in parts) == "Hm."
    assert "".join(each.response for each in parts) == "Figs."


def test_generate_takes_a_system_prompt_raw_text_or_a_suffix(server):
    assert "system\nBe brief." in prompt_of(server, "generate", prompt="Hi", system="Be brief.")
    assert prompt_of(server, "generate", prompt="a b", raw=True) == "a b"
    assert prompt_of(server, "generate", prompt="a", suffix="b") == "[SUFFIX]b[PREFIX]a"


def test_generates_context_carries_the_conversation(server, client):
    first = client.generate("actor", "My name is Ann.", options=GREEDY)
    assert len(first.context) == first.prompt_eval_count + first.eval_count
    prompt = prompt_of(server, "generate", prompt="Who am I?", context=first.context)
    assert re.search(r"My name is Ann\..*Who am I\?", prompt, re.DOTALL)


@pytest.mark.parametrize("length", [2, 99], ids=["cut off", "ended"])
@pytest.mark.parametrize(
    ("model", "first", "second"),
    [("actor", "Sing.", "Sing."), ("actor", "Sing.", ""), ("terse", "", ""), ("actor", "", "")],
)
def test_a_context_goes_on_as_the_same_chat_would(server, model, first, second, length):
    fields, asked = {"model": model, "think": False}, script("Figs and plums.", "No.")
    options = {"num_predict": length}
    reply = post(server, "generate", prompt=asked, system=first, options=options, **fields)
    context = reply["context"]
    prompt = prompt_of(server, "generate", prompt="More?", system=second, context=context, **fields)
    turns = [user(asked), {"role": "assistant", "content": reply["response"]}, user("More?")]
    system = [{"role": "system", "content": first}] if first else []
    expected = prompt_of(server, messages=system + turns, **fields)
    # The earlier reply keeps the empty reasoning that it was given, which a chat's history lacks.
    assert prompt.replace("<think></think>", "", 1) == expected


def test_a_new_system_message_follows_the_context(server, client):
    first = client.generate("actor", "Hi", system="Sing.", options=GREEDY)
    prompt = prompt_of(server, "generate", prompt="More?", system="Shout.", context=first.context)
    assert re.search(r"system\nSing\..*Hi.*system\nShout\..*More\?", prompt, re.DOTALL)


def test_an_image_is_read_as_on_openais_route(server, client):
    picture, question = noise(40, 56), "what is that"
    parts = [chat_part(picture), {"type": "text", "text": question}]
    theirs = server.client.chat.completions.create(
        model="sees", messages=[user(parts)], max_tokens=1, temperature=0, logprobs=True
    )
    images, fields = [encoded(picture)], {"options": GREEDY, "logprobs": True}
    for ours in (
        client.chat("sees", [user(question, images=images)], **fields),
        client.generate("sees", question, images=images, **fields),
    ):
        assert ours.prompt_eval_count == theirs.usage.prompt_tokens
        expected = theirs.choices[0].logprobs.content[0].logprob
        assert ours.logprobs[0].logprob == pytest.approx(expected, abs=1e-4)
    assert "only text" in post(server, "chat", 400, messages=[user(question, images=images)])


@pytest.mark.parametrize(
    ("route", "status", "body", "words"),
    [
        ("chat", 404, {"model": "absent", "messages": [user("Hi")]}, "'absent' is not served"),
        ("chat", 400, {"messages": [{"role": "robot"}]}, "messages[0]: the role must be"),
        ("chat", 400, {"messages": [user("Hi")], "tools": [{}]}, "tools[0].function is required"),
        ("chat", 400, {"model": "embeds", "messages": [user("Hi")]}, "is an embedding model"),
        ("generate", 400, {"prompt": "a", "options": {"top_p": 2}}, "options.top_p"),
        ("generate", 400, {"prompt": "a", "options": {"num_predict": 0}}, "options.num_predict"),
        ("generate", 400, {"prompt": "a", "options": [1]}, "options must be an object"),
        ("generate", 400, {"prompt": "a", "think": "lots"}, "think"),
        ("generate", 400, {"prompt": "a", "format": "yaml"}, "format is not a JSON schema"),
        ("generate", 400, {"prompt": "a", "template": "{{ .Prompt }}"}, "raw: true"),
        ("generate", 400, {"prompt": "a", "raw": True, "system": "b"}, "system cannot be"),
        ("generate", 400, {"prompt": "a", "context": [10**6]}, "context has token"),
        ("generate", 400, {"prompt": "a", "keep_alive": "soon"}, "keep_alive is 'soon'"),
        ("generate", 400, {"model": ""}, "model is required"),
        ("embed", 400, {"input": "a"}, "needs an embedding model"),
        ("show", 404, {"model": "/etc"}, "not served"),
        ("create", 501, {}, "add a preset"),
        ("absent", 404, {}, "/api/absent"),
    ],
)
def test_an_error_is_a_string_that_names_the_cause(server, route, status, body, words):
    assert words in post(server, route, status, **body)


def test_embeddings_are_those_of_sentence_transformers(server, client):
    texts = reference_of("bert")["texts"]
    theirs = server.client.embeddings.create(model="embeds", input=texts)
    expected = np.array([each.embedding for each in theirs.data])
    ours = client.embed("embeds:latest", texts)
    unit = expected / np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(ours.embeddings, unit, atol=1e-5)
    assert ours.prompt_eval_count == theirs.usage.prompt_tokens
    old = client.embeddings("embeds", texts[0]).embedding
    np.testing.assert_allclose(old, expected[0], atol=1e-5)
    (short,) = client.embed("embeds", texts[0], dimensions=4).embeddings
    assert (len(short), np.linalg.norm(short)) == (4, pytest.approx(1))
    assert client.embed("embeds").embeddings == client.embeddings("embeds").embedding == []
    assert len(client.embed("embeds", ["fish"] * 1100).embeddings) == 1100


def test_embed_says_which_texts_it_cut(server):
    body = {"model": "embeds", "input": ["fish", "fish " * 300]}
    assert post(server, "embed", **body)["truncated"] == [1]
    assert "input[1]" in post(server, "embed", 400, truncate=False, **body)


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        *[(1800, 1800), (0.5, 0.5), ("1h30m", 5400), ("1.5s", 1.5), ("300ms", 0.3), ("90", 90)],
        *[("0", 0), ("0s", 0), ("", None), (-1, math.inf), ("-1", math.inf), ("-1m", math.inf)],
    ],
)
def test_keep_alive_is_seconds_or_a_duration(given, seconds):
    assert keep_alive(Body({"keep_alive": given}, JsonGauge())) == seconds


@pytest.mark.parametrize("given", ["1d", "m", "1h30", "nan", True, [1], "1s" * 99])
def test_any_other_keep_alive_is_refused(given):
    with pytest.raises(RequestError, match="keep_alive"):
        keep_alive(Body({"keep_alive": given}, JsonGauge()))


def test_an_empty_request_loads_and_keep_alive_says_for_how_long(server, client):
    def time_left(alias):
        return running(client, alias).expires_at - datetime.now(UTC)

    assert client.chat("plain", keep_alive="1h30m").done_reason == "load"
    client.generate("plain", "Hi", options=GREEDY)
    assert timedelta(minutes=80) < time_left("plain") <= timedelta(minutes=90)
    assert client.generate("plain", keep_alive=-1).done_reason == "load"
    assert time_left("plain").days > 20 * 365
    assert client.generate("plain", "Hi", options=GREEDY, keep_alive=0).eval_count
    eventually(lambda: not running(client, "plain"))

    client.generate("actor", "Hi", options=GREEDY, keep_alive=1800)  # It was named at start.
    assert time_left("actor").days > 20 * 365
    assert running(client, "actor").context_length == CONTEXT


def test_a_loaded_model_is_listed_once_under_the_name_that_was_last_used(server, client):
    def row_after(name):
        client.generate(name, "Hi", options=GREEDY)
        return row()

    def row():
        names = {f"{each}:latest" for each in ("actor", "terse", "mine", server.model)}
        (found,) = (each for each in client.ps().models if each.model in names)
        assert found.digest == listed(server)[found.model]["digest"]
        return found.model.removesuffix(":latest"), found.context_length

    assert row_after("terse") == ("terse", 512)
    assert row_after("actor:latest") == ("actor", CONTEXT)
    with configured(server, 'aliases."gpt-*" = "terse"\naliases.mine = "terse"'):
        assert row_after("gpt-9") == ("terse", 512)
        assert row_after("mine") == ("mine", 512)
    assert row() == (server.model, CONTEXT)


def test_a_model_of_any_task_is_unloaded_unless_it_is_pinned(server, client):
    with configured(server, after=f'[model."{server.folders["embeds"]}"]\npinned = true'):
        client.embed("embeds", "fish", keep_alive=0)
        assert "pinned" in post(server, "generate", 409, model="embeds", keep_alive=0)
        assert running(client, "embeds")
        client.embed("embeds", keep_alive=60)
    assert client.generate("embeds", keep_alive=0).done_reason == "unload"
    assert not running(client, "embeds")


def test_show_gives_what_each_model_can_do(client):
    capabilities = {
        "actor": ["completion", "tools", "thinking", "insert"],
        "plain": ["completion", "tools"],
        "sees": ["completion", "tools", "vision"],
        "embeds": ["embedding"],
    }
    assert {name: client.show(name).capabilities for name in capabilities} == capabilities


def test_a_preset_is_listed_shown_and_applied(server, client):
    assert listed(server)["terse:latest"]["details"]["parent_model"] == f"{server.model}:latest"
    shown = post(server, "show", model="terse:latest")
    assert {"num_ctx 512", "temperature 0.25", 'stop "END"'} <= {*shown["parameters"].split("\n")}
    assert (shown["system"], shown["model_info"]["llama.context_length"]) == ("Be terse.", 512)
    prompt = prompt_of(server, "generate", model="terse:latest", prompt="Hi")
    assert ("Be terse." in prompt, prompt.endswith("<think></think>")) == (True, True)
    own = prompt_of(server, "generate", model="terse", prompt="Hi", system="Sing.", think=True)
    assert ("Be terse." in own, own.endswith("<think></think>")) == (False, False)
    assert client.chat("terse", [user(script("Figs.END more"))]).message.content == "Figs."


def test_the_command_line_finds_the_server_and_slices_digests(server):
    assert server.http.head("/").status_code == 200
    assert server.http.get("/").text == "Ollama is running"
    rows = [*listed(server).values(), *server.http.get("/api/ps").json()["models"]]
    assert all(re.fullmatch("[0-9a-f]{64}", each["digest"]) for each in rows)


def test_copilot_names_sizes_and_chats_with_a_listed_model(server):
    version = server.http.get("/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)
    info = post(server, "show", model="actor:latest")["model_info"]
    assert info["general.basename"] == "actor"
    assert info[f"{info['general.architecture']}.context_length"] == CONTEXT
    reply = server.client.chat.completions.create(
        model="actor:latest", messages=[user(script("Figs."))]
    )
    assert reply.choices[0].message.content == "Figs."


def test_open_webui_finds_every_name_with_a_tag(server, client):
    names = [each.model for each in client.list().models]
    assert all(each.endswith(":latest") for each in names)
    assert names.index("actor:latest") < names.index("embeds:latest")
    assert "reranks:latest" not in names
    assert {each.model for each in client.ps().models} <= {*names}


def test_continue_reads_the_context_and_whether_to_fill_in_the_middle(server):
    shown = post(server, "show", model=None, name="actor")
    assert f"num_ctx {CONTEXT}" in shown["parameters"].split("\n")
    assert ".Suffix" in shown["template"]
    assert ".Suffix" not in post(server, "show", model="plain")["template"]


def test_enchanted_decodes_every_row_and_sees_which_take_images(server):
    rows = listed(server)
    for row in rows.values():
        texts = [row[key] for key in ("name", "model", "digest", "modified_at")]
        texts += [row["details"][key] for key in ("parent_model", "format")]
        assert ({type(each) for each in texts}, type(row["size"])) == ({str}, int)
    assert "clip" in rows["sees:latest"]["details"]["families"]
    assert "clip" not in rows["plain:latest"]["details"]["families"]


@pytest.mark.parametrize(
    ("origin", "is_allowed"),
    [
        *[(each, True) for each in ("app://obsidian.md", "tauri://localhost", "file://")],
        ("vscode-webview://1a2b", True),
        *[(each, False) for each in ("https://example.com", "http://localhost:5173", "null")],
    ],
)
def test_apps_origins_may_call_ollamas_routes_alone(server, origin, is_allowed):
    headers = {"Origin": origin}
    for response in (
        server.http.options("/api/chat", headers=headers),
        server.http.get("/api/version", headers=headers),
    ):
        assert response.is_success == is_allowed
        assert (response.headers.get("Access-Control-Allow-Origin") == origin) == is_allowed
    assert server.http.get("/v1/models", headers=headers).status_code == 403


@pytest.mark.parametrize("route", ["POST /api/pull", "DELETE /api/delete"])
def test_only_a_listed_origin_may_pull_or_delete(server, route):
    def answer():
        headers, body = {"Origin": "file://"}, {"model": "llama3.2:3b"}
        return server.http.request(*route.split(), headers=headers, json=body)

    assert "remote_management = true" in answer().text
    with configured(server, "remote_management = true"):
        assert "allowed_origins" in answer().text
    with configured(server, 'remote_management = true\nallowed_origins = ["file://"]'):
        assert "named as on Hugging Face" in answer().text


def test_the_api_key_is_needed(server):
    with configured(server, 'api_key = "oats"'):
        assert "API key" in post(server, "show", 401)
        keyed = ollama.Client(server.url, headers={"Authorization": "Bearer oats"}, **PLAIN_HTTP)
        assert keyed.ps().models


def test_pull_and_delete_are_off_by_default(server, client):
    for act in (client.pull, client.delete):
        with pytest.raises(ollama.ResponseError, match="remote_management = true") as raised:
            act("acme/tiny")
        assert raised.value.status_code == 403
    with pytest.raises(ollama.ResponseError, match="plain:latest is already served here"):
        client.pull("plain:latest")


def test_a_model_is_pulled_listed_and_deleted(server, client):
    with configured(server, "remote_management = true"):
        first, *steps, _, _, last = client.pull("acme/tiny:latest", stream=True)
        assert (first.status, last.status) == ("pulling manifest", "success")
        assert all(re.fullmatch("sha256:[0-9a-f]{64}", each.digest) for each in steps)
        assert steps[-1].completed == steps[-1].total == listed(server)["acme/tiny:latest"]["size"]
        assert client.pull("hf.co/acme/tiny-GGUF").status == "success"
        assert listed(server)["acme/tiny-GGUF:Q4_K_M"]["details"]["format"] == "gguf"
        for name in ("acme/tiny:latest", "hf.co/acme/tiny-GGUF"):
            assert client.delete(name).status == "success"
        assert not [*(server.home / "hub").glob("models--*")]
        with pytest.raises(ollama.ResponseError, match="cannot pull acme/absent"):
            list(client.pull("acme/absent", stream=True))


def test_remote_management_reaches_no_path(server, client, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    asked = server.hub.requests
    with configured(server, "remote_management = true"):
        for name in (str(tmp_path), "../models", "llama3.2:3b"):
            for act in (client.pull, client.delete):
                with pytest.raises(ollama.ResponseError) as raised:
                    act(name)
                assert raised.value.status_code == 404
        assert client.pull("plain:latest").status == "success"  # The owner's folder is here.
        for name in ("plain", str(server.folders["plain"])):
            with pytest.raises(ollama.ResponseError, match="alias"):
                client.delete(name)
    assert (server.folders["plain"] / "config.json").exists()
    assert server.hub.requests == asked
