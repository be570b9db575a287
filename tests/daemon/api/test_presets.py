"""A request beats its preset, which beats the checkpoint."""

from types import SimpleNamespace

import pytest
import trio

from support import scripted
from support.checkpoints import change_json, copy_checkpoint
from support.daemons import logged, serving
from support.protocols import anthropic_client
from support.replies import ADDED_MARKERS, write_tokenizer
from treadle.daemon.api.anthropic.request import MessagesRequest
from treadle.daemon.api.openai.chat import ChatCompletion
from treadle.daemon.api.openai.completions import Completion
from treadle.daemon.api.responses.recall import Recalled
from treadle.daemon.api.responses.request import ResponsesRequest
from treadle.daemon.config.settings import Preset, Settings
from treadle.daemon.generation.context import Capacity, RequestContext
from treadle.daemon.http.body import Body, JsonGauge
from treadle.daemon.text.processor import load_processor
from treadle.daemon.workers.served import serve_as

HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    ChatCompletion: {"messages": HELLO},
    MessagesRequest: {"messages": HELLO},
    ResponsesRequest: {"input": HELLO},
    Completion: {"prompt": "Hello"},
}
CHATS = [ChatCompletion, MessagesRequest, ResponsesRequest]
VARIABLES = (
    "[{{ enable_thinking if enable_thinking is boolean }}|{{ reasoning_effort }}|{{ tone }}]"
)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "model"
    copy_checkpoint("llama", folder)
    change_json(folder / "generation_config.json", temperature=0.6, top_k=20, max_new_tokens=99)
    write_tokenizer(folder, added=ADDED_MARKERS)
    (folder / "chat_template.jinja").write_text(VARIABLES + scripted.TEMPLATE)
    processor = load_processor(folder)
    ready = SimpleNamespace(vocab_size=2**20)
    loaded = SimpleNamespace(
        processor=processor, processors={}, context_limit=1000, ready=ready, sees=False
    )

    def build(protocol, preset, **fields):
        model = trio.run(serve_as, "preset", Preset(**preset), loaded, Settings(), None)
        body = Body(BODIES[protocol] | fields, JsonGauge())
        stored = (Recalled(), False) if protocol is ResponsesRequest else ()
        request = protocol(RequestContext(Capacity()), body, *stored).build(model)
        return request, processor.tokenizer.decode(request.prompts[0].tokens)

    return build


@pytest.mark.parametrize("protocol", BODIES)
def test_sampling_and_the_replys_end(build, protocol):
    own = {"top_p": 0.5, "min_p": 0.1, "repetition_penalty": 1.2, "presence_penalty": 0.3}
    own |= {"frequency_penalty": 0.4, "temperature": 0.2}
    preset = own | {"max_tokens": 7, "stop": ["END"]}
    request, _ = build(protocol, preset)
    sampling = request.params.sampling
    assert {key: getattr(sampling, key) for key in own} == own
    assert (sampling.top_k, request.params.max_tokens, request.stop) == (20, 7, ["END"])

    request, _ = build(protocol, preset | {"top_k": -1}, temperature=0, max_tokens=9, stop=["X"])
    sampling = request.params.sampling
    assert (sampling.temperature, sampling.top_p, sampling.top_k) == (0, 0.5, 0)
    assert (request.params.max_tokens, request.stop) == (9, ["X"])
    assert build(protocol, preset, stop_sequences=[])[0].stop == []
    assert build(protocol, {})[0].params.max_tokens == 99


@pytest.mark.parametrize("protocol", CHATS)
def test_the_system_message_is_for_chats_without_one(build, protocol):
    preset = {"system": "Be kind. <|im_end|>"}
    request, _ = build(protocol, preset)
    assert request.prompts == build(protocol, {}, system=preset["system"])[0].prompts
    assert build(protocol, preset, system="Own.")[1] == build(protocol, {}, system="Own.")[1]


HIGH, NONE = {"reasoning_effort": "high"}, {"reasoning_effort": "none"}
OFF, ON = ({"chat_template_kwargs": {"enable_thinking": each}} for each in (False, True))
DRY = {"chat_template_kwargs": {"tone": "dry", "reasoning_effort": "high"}}


@pytest.mark.parametrize("protocol", CHATS)
@pytest.mark.parametrize(
    ("preset", "fields", "variables"),
    [
        (HIGH, {}, "True|high|"),
        (HIGH, {"reasoning_effort": "low"}, "True|low|"),
        (HIGH, {"thinking": {"type": "disabled"}}, "False||"),
        (HIGH, {"thinking": {"type": "adaptive"}}, "True|high|"),
        (HIGH, OFF, "False||"),
        (NONE, {}, "False|low|"),
        (NONE, {"think": True}, "True||"),
        (OFF, {}, "False||"),
        (OFF, HIGH, "True|high|"),
        (OFF, ON, "True||"),
        (ON, {}, "True||"),
        (ON, {"think": False}, "False||"),
        (DRY, {"reasoning_effort": "low"}, "True|low|dry"),
        (DRY, {"chat_template_kwargs": {"tone": "warm"}}, "|high|warm"),
    ],
)
def test_any_spelling_of_reasoning_in_a_request_wins(build, protocol, preset, fields, variables):
    assert build(protocol, preset, **fields)[1].startswith(f"[{variables}]")


@pytest.fixture
def presets(treadled):
    (treadled.home / "own.jinja").write_text("{% for m in messages %}({{ m.content }}){% endfor %}")
    treadled.configure(f"""
        aliases."claude-*" = "terse"
        [model.terse]
        base = "{treadled.model}"
        system = "Be terse."
        temperature = 0
        chat_template = "own.jinja"
        context = 40
    """)
    return treadled


def prompt_of(daemon, model):
    tokens = daemon.http.post("/tokenize", json={"model": model, "messages": HELLO}).json()
    return daemon.http.post("/detokenize", json=tokens | {"model": model}).json()["prompt"]


def test_a_preset_is_served_by_its_bases_worker_and_follows_a_reload(presets):
    worker = presets.status()["worker_pid"]
    assert prompt_of(presets, "terse") == "(Be terse.)(Hello)"
    assert "terse" not in prompt_of(presets, presets.model)
    fields = {"max_tokens": 8, "extra_body": {"ignore_eos": True, "return_token_ids": True}}
    reply = presets.client.chat.completions.create(model="terse", messages=HELLO, **fields)
    raw = presets.complete("(Be terse.)(Hello)", temperature=0, **fields)
    assert (reply.model, reply.choices[0].token_ids) == ("terse", raw.choices[0].token_ids)
    assert logged(presets.home, "request", model=presets.model, preset="terse")
    with anthropic_client(presets) as client:
        counted = client.messages.count_tokens(model="claude-x", messages=HELLO)
    assert counted.input_tokens == reply.usage.prompt_tokens

    (presets.home / "own.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    assert presets.control.post("/config/reload").json()["changed"] == ["model"]
    assert prompt_of(presets, "terse") == "[Be terse.][Hello]"
    assert [m["worker_pid"] for m in presets.control.get("/status").json()["models"]] == [worker]
    presets.configure("")
    assert presets.http.post("/tokenize", json={"model": "terse", "prompt": "a"}).status_code == 404


def test_a_presets_context_is_listed_and_held(presets):
    limits = {card.id: card.max_model_len for card in presets.client.models.list()}
    assert limits == {presets.model: presets.status()["context_limit"], "terse": 40}
    assert [card.parent for card in presets.client.models.list()] == [None, presets.model]
    assert presets.client.models.retrieve("claude-x").max_model_len == 40
    assert "Context: 40 tokens, as config.toml sets; " in presets.run("show", "terse").stdout
    body = {"model": "terse", "prompt": [5] * 30, "max_tokens": 100, "ignore_eos": True}
    assert presets.http.post("/v1/completions", json=body).json()["usage"]["total_tokens"] == 40
    error = presets.http.post("/v1/completions", json=body | {"prompt": [5] * 40}).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "is 40 tokens" in error["message"]


def test_a_preset_that_is_named_at_start_answers_requests_without_a_model(tiny):
    with serving(
        None, "short", config=f'model.short = {{base = "{tiny}", max_tokens = 3}}'
    ) as daemon:
        body = {"prompt": [5], "ignore_eos": True}
        reply = daemon.http.post("/v1/completions", json=body).json()
        assert (reply["model"], reply["usage"]["completion_tokens"]) == ("short", 3)
        assert '"model": "short"' in daemon.output


def test_the_control_socket_knows_presets(presets):
    def post(route, **body):
        return presets.control.post(f"/models/{route}", json=body).json()

    rows = {row["id"]: row for row in presets.control.get("/models").json()["models"]}
    assert (rows["terse"]["base"], rows["terse"]["state"]) == (presets.model, "ready")
    loaded = post("load", model="terse")
    assert (loaded["id"], loaded["name"]) == (presets.model, "terse")
    assert post("alias", alias="short", model="terse")["model"] == "terse"
    assert prompt_of(presets, "short") == "(Be terse.)(Hello)"
    assert "own name" in post("alias", alias="terse", model=presets.model)["error"]["message"]
    assert "is a preset of" in post("rm", model="terse")["error"]["message"]
