"""Downloads by the real huggingface_hub from a mock Hub on the loopback interface."""

import hashlib
import json
import os
import shutil
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants

from helpers import load_checkpoint, run_process
from pocketlm.checkpoint.adapter import Adapter, save_adapter
from pocketlm.checkpoint.metadata import open_checkpoint
from pocketlm.storage import read_tensors, write_tensors
from reference_models import edit_json, save_reference_model

NAME = "someone/model"
SAMPLE_COMMAND = "sample", "--ckpt", NAME, "--max-new-tokens", 2


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # branch or commit -> (commit, directory)
        self.requests = []
        self.fault = None  # (substring of the path, status, headers, body)
        self.truncated_file = None

    def publish(self, directory, branch="main"):
        commit = hashlib.sha1(str(directory).encode()).hexdigest()
        self.revisions[branch] = self.revisions[commit] = commit, Path(directory)

    def fail_with(self, status, code="", path="", body=b""):
        self.fault = path, status, {"X-Error-Code": code}, body

    def count_requests(self, text):
        return sum(text in path for path in self.requests)


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        if hub.fault and hub.fault[0] in path:
            return self.respond(*hub.fault[1:])
        if NAME not in path:
            return self.respond(404, {"X-Error-Code": "RepoNotFound"})
        match path.partition(NAME)[2].split("/")[1:]:
            case ["resolve", revision, file_name]:
                pass
            case ["revision", revision]:
                file_name = None
            case _:
                revision, file_name = "main", None
        if revision not in hub.revisions:
            return self.respond(404, {"X-Error-Code": "RevisionNotFound"})
        commit, directory = hub.revisions[revision]
        if not file_name:
            siblings = [{"rfilename": file.name} for file in directory.iterdir()]
            info = {"id": NAME, "sha": commit, "siblings": siblings}
            return self.respond(200, {}, json.dumps(info).encode())
        body = (directory / file_name).read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
        self.respond(200, headers, body, is_truncated=file_name == hub.truncated_file)

    do_HEAD = do_GET

    def do_CONNECT(self):
        """Act as a proxy that refuses every tunnel."""
        self.respond(403, {})

    def respond(self, status, headers, body=b"", is_truncated=False):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if is_truncated else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def set_endpoint(monkeypatch):
    """huggingface_hub reads its environment variables on import, so its constants are patched."""

    def set_endpoint(url):
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    return set_endpoint


@pytest.fixture
def hub(monkeypatch, tmp_path, trained_runs, set_endpoint):
    for name in [name for name in os.environ if name.upper().endswith(("_PROXY", "_TOKEN"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("POCKETLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between retries
    huggingface_hub.close_session()  # a new session reads the proxy variables
    with MockHub() as server:
        set_endpoint(server.url)
        server.publish(shutil.copytree(trained_runs["llama"], tmp_path / "published"))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
    huggingface_hub.close_session()


@pytest.fixture
def closed_port_address():
    with socket.socket() as bound_socket:  # bound but not listening, so connections are refused
        bound_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound_socket.getsockname()[1]}"


def assert_same_weights(name, expected_name):
    actual, expected = load_checkpoint(name)[0], load_checkpoint(expected_name)[0]
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_a_model_is_downloaded_once_and_then_needs_no_request(hub, caplog, monkeypatch):
    Path("published/pytorch_model.bin").write_text("not needed")
    assert_same_weights(NAME, "published")
    assert hub.count_requests("model.safetensors") and not hub.count_requests(".bin")
    hub.requests.clear()
    assert_same_weights(NAME, "published")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same_weights(NAME, "published")
    assert not hub.requests and "cached files" not in caplog.text


def test_a_sharded_model(hub, tmp_path):
    save_reference_model("llama3", tmp_path / "sharded")
    hub.publish(tmp_path / "sharded")
    assert_same_weights(NAME, "sharded")


def test_the_config_is_checked_before_the_weights_are_downloaded(hub, run_expecting_error):
    edit_json(Path("published/config.json"), model_type="mamba")
    assert "model_type mamba" in run_expecting_error(*SAMPLE_COMMAND)
    assert not hub.count_requests("safetensors")


@pytest.mark.parametrize(
    ("pattern", "expected"), [("*.safetensors", "pickled"), ("*.json", "has no config.json")]
)
def test_a_repository_in_another_format(hub, run_expecting_error, pattern, expected):
    for path in Path("published").glob(pattern):
        path.unlink()
    assert expected in run_expecting_error(*SAMPLE_COMMAND)


def download_to_cache(*file_names):
    for file_name in file_names:
        huggingface_hub.hf_hub_download(NAME, file_name)


def test_a_partly_cached_model_is_completed_at_its_own_commit(hub, trained_runs):
    Path("published/chat_template.jinja").write_text("template")
    download_to_cache("config.json", "tokenizer.json", "model.safetensors")
    hub.publish(trained_runs["gpt"])
    hub.requests.clear()
    assert open_checkpoint(NAME).tokenizer.config["chat_template"] == "template"
    assert_same_weights(NAME, "published")
    assert not hub.count_requests("safetensors")


def test_a_file_that_was_deleted_from_the_cache_is_downloaded_again(hub):
    path = open_checkpoint(NAME).source.directory / "tokenizer_config.json"
    path.unlink()
    open_checkpoint(NAME)
    assert path.exists()


def test_a_model_that_another_program_cached_works_offline(hub, run_script, monkeypatch):
    download_to_cache("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    stderr = run_script(*SAMPLE_COMMAND).stderr
    assert "Using the cached files" in stderr and "chat_template.jinja" in stderr
    assert not hub.requests


def test_an_adapter_selects_the_revision_of_its_base(hub, trained_runs, run_expecting_error):
    peft_config = Path("adapter/adapter_config.json")
    peft_config.parent.mkdir()
    hub.publish("published", branch="v1")
    base = open_checkpoint("published")
    zeros = torch.zeros(1, base.config.width), torch.zeros(base.config.mlp_width, 1)
    adapter = Adapter(1, 1, {"layers.0.mlp.up_proj": zeros})
    save_adapter(peft_config.parent, adapter, 0.0, base.config, base.base)
    weights = peft_config.with_name("adapter_model.safetensors")
    write_tensors(weights, dict(read_tensors(weights)))  # PEFT stores no identity of the base
    hub.publish(trained_runs["gpt"])
    edit_json(peft_config, base_model_name_or_path=NAME, revision="v1")
    assert_same_weights("adapter", "published")
    assert_same_weights(NAME, trained_runs["gpt"])
    edit_json(peft_config, revision="v2")
    assert "RevisionNotFoundError" in run_expecting_error("sample", "--ckpt", "adapter")


@pytest.mark.parametrize(
    ("fault", "token", "expected"),
    [
        (dict(status=404, code="RepoNotFound"), "hf_valid", "Repository Not Found"),
        (dict(status=401), "hf_expired", "401"),
        (dict(status=403, code="GatedRepo", path="resolve"), "hf_valid", "gated repo"),
        (dict(status=429), None, "429"),
        (dict(status=429, path="model.safetensors"), None, "429"),
        (dict(status=503), None, "503"),
        (dict(status=200, body=b"<html>Log in</html>"), None, "JSONDecodeError"),
        (dict(status=200, body=b"<html>Log in</html>", path="resolve"), None, "HF_ENDPOINT"),
    ],
)
def test_an_http_error_is_quoted_in_one_line(
    hub, run_script, run_expecting_error, monkeypatch, fault, token, expected
):
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    hub.fail_with(**fault)
    assert expected in run_expecting_error(*SAMPLE_COMMAND)
    hub.fault = None
    assert_same_weights(NAME, "published")


@pytest.mark.parametrize("file_name", ["tokenizer.json", "model.safetensors"])
def test_a_truncated_download_is_reported_and_can_be_retried(hub, run_expecting_error, file_name):
    hub.truncated_file = file_name
    assert "RemoteProtocolError" in run_expecting_error(*SAMPLE_COMMAND)
    hub.truncated_file = None
    assert_same_weights(NAME, "published")


def test_a_proxy_that_refuses_the_connection(
    hub, run_expecting_error, monkeypatch, set_endpoint, closed_port_address
):
    set_endpoint(f"https://{closed_port_address}")
    for proxy, expected in (hub.url, "ProxyError"), (f"http://{closed_port_address}", "refused"):
        monkeypatch.setenv("HTTPS_PROXY", proxy)
        huggingface_hub.close_session()
        assert expected in run_expecting_error(*SAMPLE_COMMAND)


@pytest.mark.parametrize("scheme", ["socks5", "socks"])
def test_a_socks_proxy(hub, run_expecting_error, monkeypatch, closed_port_address, scheme):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://{closed_port_address}")
    assert "socks" in run_expecting_error(*SAMPLE_COMMAND)


def test_no_network(hub, run_expecting_error, monkeypatch, set_endpoint, closed_port_address):
    set_endpoint(f"http://{closed_port_address}")
    assert "ConnectError" in run_expecting_error(*SAMPLE_COMMAND)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in run_expecting_error(*SAMPLE_COMMAND)


def test_a_run_named_without_its_directory_is_suggested(hub, run_expecting_error):
    Path("runs/mine").mkdir(parents=True)
    assert "write runs/mine" in run_expecting_error("sample", "--ckpt", "mine")


@pytest.mark.parametrize("name", ["./model", "runs/model", "published/model", "a/b/c", "a--b"])
def test_a_missing_local_path_causes_no_request(hub, run_expecting_error, name):
    assert "there is no directory" in run_expecting_error("sample", "--ckpt", name)
    assert not hub.requests


def test_a_process_prints_one_line_for_a_mistyped_name(hub):
    environment = {"HF_ENDPOINT": hub.url, "HF_HOME": "empty", "HF_HUB_OFFLINE": "0"}
    result = run_process("sample", "--ckpt", "someone/gtp2", env=environment)
    assert result.returncode == 1 and result.stderr.count("\n") == 1, result.stderr
    assert "check the name" in result.stderr
