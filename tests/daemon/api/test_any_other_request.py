"""Damaged requests for vectors, images, Ollama's routes, stored responses and the page."""

import json
import re
from urllib.parse import quote, urlencode

import numpy as np
import pytest

from support.fuzzing import ODD_PIECES, damaged, garbled, rounds
from support.images import data_url, encoded, noise
from support.ollama_daemon import WEATHER, configured, serving_for_ollama
from support.page import logged_in

URL, BASE64 = data_url(noise(8, 8)), encoded(noise(8, 8))
TEXT = {"type": "text", "text": "a"}
OLLAMA = {
    "stream": True,
    "keep_alive": "1h30m",
    "think": False,
    "format": {"type": "object", "properties": {"a": {"type": "string"}}},
    "logprobs": True,
    "top_logprobs": 1,
    "options": {"num_predict": 1, "seed": 1, "top_k": 5, "stop": ["a"], "repeat_last_n": 64}
    | {"temperature": 0.5, "repeat_penalty": 1.1, "num_ctx": 99},
}
POOLING = {"truncate": True, "cache_salt": "a", "truncation_side": "right"}
STORED_INPUT = [
    {"role": "user", "id": "a", "content": [{"type": "input_text", "text": "b"}]},
    {"type": "message", "role": "assistant", "content": "c"},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "c"}]},
    {"type": "function_call", "call_id": "d", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "d", "output": [TEXT]},
]


def seeing(*parts):
    return {"model": "sees", "messages": [{"role": "user", "content": [*parts, TEXT]}]}


BODIES = {
    "/api/chat": OLLAMA
    | {
        "model": "terse:latest",
        "messages": [
            {"role": "user", "content": "a", "images": []},
            {
                "role": "assistant",
                "thinking": "b",
                "tool_calls": [{"id": "c", "function": {"name": "weather", "arguments": {"a": 1}}}],
            },
            {"role": "tool", "content": "d", "tool_name": "weather", "tool_call_id": "c"},
        ],
        "tools": [WEATHER],
    },
    "/api/generate": OLLAMA
    | {"model": "actor", "prompt": "a", "system": "b", "context": [5, 6], "template": ""}
    | {"raw": False, "suffix": "", "images": []},
    "/api/generate?images": OLLAMA | {"model": "sees", "prompt": "a", "images": [BASE64]},
    "/api/show": {"model": "terse", "name": "", "verbose": True},
    "/api/embed": POOLING
    | {"model": "embeds", "input": ["a", "b c"], "dimensions": 8, "keep_alive": 600},
    "/api/embeddings": POOLING | {"model": "embeds", "prompt": "a"},
    "/v1/embeddings": POOLING
    | {"model": "embeds", "input": ["a", "b c"], "dimensions": 8, "input_type": "query"}
    | {"encoding_format": "float", "normalize": True},
    "/v1/embeddings?ids": POOLING | {"model": "embeds", "input": [[5, 6]], "token_ids": "model"},
    "/v1/rerank": POOLING
    | {"model": "reranks", "query": "a", "documents": ["b", {"text": "c"}], "top_n": 1}
    | {"return_documents": True, "max_tokens_per_doc": 5, "rank_fields": ["text"]},
    "/v1/chat/completions": seeing(
        {"type": "image_url", "image_url": {"url": URL, "detail": "low"}},
        {"type": "image", "data": BASE64},
    )
    | {"max_tokens": 1},
    "/v1/messages/count_tokens": seeing(
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}},
        {"type": "image", "source": {"type": "url", "url": URL}},
    ),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny):
    with serving_for_ollama(tmp_path_factory.mktemp("models"), tiny) as daemon:
        daemon.configure(
            f"{daemon.config}\n[model.actor]\nmax_tokens = 1\n[model.sees]\ncontext = 400"
        )
        yield daemon


def is_answered(response, story):
    """Otherwise it was refused, in words."""
    assert response.status_code in (200, 400, 403, 404, 405), (response.text, story)
    assert "server_error" not in response.text, story
    if response.status_code == 200:
        assert '{"error":' not in response.text or "allows no token" in response.text, story
        return True
    error = response.json()["error"]
    assert 0 < len(error if isinstance(error, str) else error["message"]) < 20_000, story
    return False


@pytest.mark.parametrize("path", BODIES)
def test_a_damaged_body_gets_a_reply_or_a_refusal(server, path):
    assert is_answered(server.http.post(path, json=BODIES[path]), path)
    for rng in rounds(path, 12):
        body = damaged(BODIES[path], rng)
        if body.get("keep_alive") in (0, 0.5, 1, 2, 3, 5e-324, 1e-300):
            del body["keep_alive"]  # Loading again is slow.
        response = server.http.post(path, content=json.dumps(body))
        if is_answered(response, body) and "embed" in path:
            reply = response.json()
            vectors = [
                each["embedding"] for each in reply.get("data", [reply]) if "embedding" in each
            ]
            assert np.isfinite(np.array(reply.get("embeddings", vectors), float)).all(), body
    assert not any(each["restarts"] for each in server.control.get("/status").json()["models"])


def test_a_damaged_name_pulls_and_deletes_only_in_the_hubs_cache(server):
    def owners_files():
        return sorted(each for folder in server.folders.values() for each in folder.rglob("*"))

    names = ["acme/tiny:latest", "hf.co/acme/tiny-GGUF:Q4_K_M", "acme/tiny@main", "plain"]
    names += ["actor", "https://huggingface.co/acme/tiny/tree/main"]
    before = owners_files()
    with configured(server, "remote_management = true"):
        for rng in rounds("management", 20):
            body = {"model": rng.choice(names), "stream": rng.random() < 0.5, "insecure": False}
            garble = body | {"model": garbled(body["model"], rng)}
            body = rng.choice([garble, garble, damaged(body, rng)])
            if re.search(r"^\W|\.\.", str(body.get("model"))):
                continue  # It may be a path, and a broken guard must delete only this test's files.
            for method, path in ("POST", "/api/pull"), ("DELETE", "/api/delete"):
                response = server.http.request(method, path, content=json.dumps(body))
                assert response.status_code in (200, 400, 404, 409), (response.text, body)
                assert "internal error" not in response.text, body
    assert owners_files() == before
    assert "Traceback" not in server.output


def test_whatever_was_stored_can_be_listed_and_continued(server):
    def create(**fields):
        body = {"model": "actor", "max_output_tokens": 1} | fields
        return server.http.post("/v1/responses", content=json.dumps(body))

    first = create(input="a").json()
    reference = {"type": "item_reference", "id": first["output"][0]["id"]}
    sound = {"input": [reference, *STORED_INPUT], "previous_response_id": first["id"]}
    sound |= {"metadata": {"a": "b"}, "instructions": "a", "store": True}
    assert is_answered(create(**sound), sound)
    for rng in rounds("stored", 12):
        created = create(**(body := damaged(sound, rng)))
        if is_answered(created, body) and (reply := created.json())["store"]:
            path = f"/v1/responses/{reply['id']}"
            assert server.http.get(path).json() == reply, body
            assert is_answered(server.http.get(f"{path}/input_items"), body), body
            assert is_answered(create(input="b", previous_response_id=reply["id"]), body), body


def test_damaged_ids_and_queries(server):
    stored = server.http.post("/v1/responses", json={"model": "actor", "input": "a"}).json()["id"]
    targets = [
        ("/v1/responses/{}", stored, {"stream": "false"}),
        ("/v1/responses/{}/input_items", stored, {"limit": "5", "order": "asc", "after": ""}),
        ("/v1/models/{}", "hf.co/acme/tiny-GGUF:Q4_K_M", {"a": ""}),
        ("/v1/models/{}", "terse:latest", {"a": ""}),
        ("/ui/static/{}", "index.html", {"a": ""}),
        ("/ui/api/{}", "logs", {"lines": "5", "after": "1-1", "level": "info", "text": "a"}),
        ("/ui/api/{}", "logs", {"request": "a", "model": "a"}),
    ]
    with logged_in(server) as page:
        for rng in rounds("queries", 60):
            path, name, query = rng.choice(targets)
            if rng.random() < 0.5:
                name = quote(garbled(name, rng), safe="%:")
            else:
                query = query | {(key := rng.choice(list(query))): garbled(query[key], rng)}
            target = f"{path.format(name)}?{urlencode(query, safe='%')}"[:8000]
            response = page.get(server.url + target)
            assert response.status_code in (200, 308, 400, 404, 405), (response.text, target)


def test_only_the_very_code_and_session_let_a_page_in(server):
    def ascii_garbled(text, rng):
        return garbled(text, rng, [each for each in ODD_PIECES if each.isprintable()])[
            :2000
        ].strip()

    code = server.control.post("/ui/code").json()["url"].partition("#code=")[2]
    with logged_in(server) as page:
        ((name, cookie),), token = page.cookies.items(), page.headers["X-Treadle-Token"]
    for rng in rounds("login", 30):
        body = rng.choice([{"code": garbled(code, rng)}, damaged({"code": code}, rng)])
        if body.get("code") != code:
            assert not is_answered(
                server.http.post("/ui/api/session", content=json.dumps(body)), body
            )
        headers = {"Cookie": f"{name}={cookie}", "X-Treadle-Token": token}
        headers[key] = ascii_garbled(headers[key := rng.choice(list(headers))], rng)
        sent = {key: value.encode() for key, value in headers.items()}
        if is_answered(server.http.get("/ui/api/activity", headers=sent), headers):
            assert (cookie in headers["Cookie"], headers["X-Treadle-Token"]) == (True, token)
    assert server.http.post("/ui/api/session", json={"code": code}).status_code == 200
