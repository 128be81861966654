"""Who may use the server, and what a client may make it read."""

import base64
import io
import socket

import openai
import pytest
from PIL import Image

from support.commands import run_kvpass
from support.serving import HELLO, Connection

BODY = {"messages": HELLO, "max_tokens": 1}
PAGE = "https://page.example"


def status_of(server, **headers):
    return server.http.post("/v1/chat/completions", json=BODY, headers=headers).status_code


def test_a_key_guards_all_but_health(alone, serving):
    server = serving(alone, api_key="secret", host_names=None)
    assert server.chat(max_tokens=1).choices
    with pytest.raises(openai.AuthenticationError):
        Connection(server.url, "secre").chat()
    assert [server.http.get(path).status_code for path in ("/v1/models", "/metrics", "/health")] == [
        401,
        401,
        200,
    ]
    assert status_of(server, authorization="Bearer sécret".encode()) == 401
    assert status_of(server, authorization="Bearer secret", host="models.example") == 200


def test_other_origins_and_host_names_are_refused(server):
    assert [status_of(server, origin=each) for each in (PAGE, "null", "http://127.0.0.1:1", server.url)] == [
        403
    ] * 3 + [200]
    assert status_of(server, host="page.example:8000") == 403
    assert server.http.get("/v1/models", headers={"host": "127.0.0.1.page.example"}).status_code == 403
    assert [status_of(server, host=each) for each in ("LOCALHOST:8000", "[::1]:8000")] == [200, 200]
    preflight = server.http.options(
        "/v1/completions", headers={"origin": PAGE, "access-control-request-method": "POST"}
    )
    assert preflight.status_code == 403 and "access-control-allow-origin" not in preflight.headers


def test_an_origin_may_be_allowed(alone, serving):
    server = serving(alone, api_key="secret", origins=[PAGE])
    asked = {
        "origin": PAGE,
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    assert (
        server.http.options("/v1/completions", headers=asked).headers["access-control-allow-origin"] == PAGE
    )
    statuses = [
        status_of(server, origin=each, authorization="Bearer secret") for each in (PAGE, f"{PAGE}.org")
    ]
    assert statuses == [200, 403]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "give --api-key, or waive it with --no-api-key"),
        (["--host", ""], "give --api-key"),
        (["--api-key", ""], "not empty"),
        (["--port", 70000], "--port must be"),
        (["--allow-origin", "page.example"], "a scheme and a host"),
    ],
)
def test_the_command_refuses_before_it_looks_for_the_model(capsys, monkeypatch, tmp_path, flags, message):
    monkeypatch.delenv("KVPASS_API_KEY", raising=False)
    status, _, err = run_kvpass(capsys, "serve", tmp_path, *flags)
    assert status == 2 and message in err


def test_a_port_that_is_taken(server, capsys, tmp_path):
    assert "Address already in use" in run_kvpass(capsys, "serve", tmp_path, "--port", server.address[1])[2]


def data_url(size, kind="PNG"):
    Image.new("1", size).save(data := io.BytesIO(), kind)
    return "data:image/png;base64," + base64.b64encode(data.getvalue()).decode()


def test_images_come_only_as_data_urls(server, tmp_path):
    def refusal(*parts):
        with pytest.raises(openai.BadRequestError) as caught:
            server.chat([{"role": "user", "content": list(parts)}])
        return caught.value.body["message"]

    def image(url):
        return {"type": "image_url", "image_url": {"url": url}}

    Image.new("RGB", (4, 4)).save(path := tmp_path / "a.png")
    with socket.create_server(("127.0.0.1", 0)) as bystander:
        for url in (f"http://127.0.0.1:{bystander.getsockname()[1]}/a.png", path.as_uri(), str(path)):
            assert "fetches no URL" in refusal(image(url))
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()
    assert "text or image_url" in refusal({"type": "image", "image": str(path)})
    assert "damaged" in refusal(image(data_url((4, 4))[:60])) and "damaged" in refusal(
        image(data_url((4, 4), "BMP"))
    )
    assert "pixels" in refusal(image(data_url((6000, 6000))))
    assert "long side" in refusal(image(data_url((1, 201))))
    assert "at most 8 images" in refusal(*[image(data_url((4, 4)))] * 9)
    assert "takes no image" in refusal(image(data_url((4, 4))))
