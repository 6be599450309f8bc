"""Exported files, run by real llama.cpp and Ollama."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch

from chat_helpers import SPECIAL_TOKENS, create_chat_tokenizers
from helpers import (
    EDGE_CASE_TEXTS,
    SMOLLM_INSTRUCT,
    load_checkpoint,
    make_small_model,
    require_pretrained,
    write_records,
)
from pocketlm.checkpoint.model import save_model
from pocketlm.tokenization.chat_template import PLAIN_TEMPLATE, ChatTemplate
from pocketlm.tokenization.messages import make_user_message
from reference_models import FAMILIES, edit_json, save_reference_model, save_with_distinct_head


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_server(command, port, readiness_path, environment=None):
    """Start a server on the loopback interface, and yield a function that posts JSON to it."""
    pytest.importorskip("gguf")
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]} on the PATH")

    def post_json(path, **content):
        body = json.dumps(content).encode() if content else None
        request = Request(f"http://127.0.0.1:{port}/{path}", body)
        return json.load(build_opener(ProxyHandler({})).open(request, timeout=120))

    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(command, stdout=log, stderr=log, env=environment) as server:
            try:
                for _ in range(600):
                    assert server.poll() is None, (log.seek(0), log.read())
                    with suppress(OSError):
                        post_json(readiness_path)
                        break
                    time.sleep(0.05)
                yield post_json
            finally:
                server.terminate()  # Ollama then stops its own subprocesses


@pytest.fixture
def serve_model(run_script):
    pytest.importorskip("gguf")

    def serve_model(directory, *flags):
        run_script("export", "--ckpt", directory, "--out", "model.gguf", *flags)
        command, port = ["llama-server", "-m", "model.gguf", "-c", "256"], find_free_port()
        return run_server([*command, "--host", "127.0.0.1", "--port", str(port)], port, "health")

    return serve_model


@pytest.fixture(scope="module")
def serve_with_ollama(run_script, tmp_path_factory):
    home, port = tmp_path_factory.mktemp("ollama"), find_free_port()
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_MODELS": f"{home}/models"}
    environment |= {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    environment["HTTPS_PROXY"] = f"http://127.0.0.1:{port}"  # so no request leaves the machine

    def serve_with_ollama(directory):
        run_script("export", "--ckpt", directory, "--out", "my model.gguf")
        command = ["ollama", "create", "my-model", "-f", "my model.Modelfile"]
        subprocess.run(command, env=environment, check=True, capture_output=True)
        return partial(post_json, "api/chat", model="my-model", stream=False, keep_alive=0)

    with run_server(["ollama", "serve"], port, "api/version", environment) as post_json:
        yield serve_with_ollama


def assert_same_text(post_json, directory, text, texts=EDGE_CASE_TEXTS, tolerance=0.01):
    model, tokenizer = load_checkpoint(directory)
    for input_text in [text, *texts]:
        ids = post_json("tokenize", content=input_text, add_special=True)["tokens"]
        assert ids == tokenizer.bos_token_ids + tokenizer.encode(input_text)
    prompt = tokenizer.bos_token_ids + tokenizer.encode(text)
    # The server fails on invalid UTF-8, which a random model generates, so suppress those tokens.
    suppressed_ids = [
        id
        for id in range(model.config.vocab_size)
        if "\ufffd" in (tokenizer.decode([id]) or "\ufffd")
    ]
    options = dict(
        n_predict=16,
        temperature=0,
        return_tokens=True,
        logit_bias=[[id, False] for id in suppressed_ids],
    )
    generated = post_json("completion", prompt=prompt, **options)["tokens"]
    logits = model(torch.tensor([prompt + generated]))[0, len(prompt) - 1 : -1]
    max_logits = logits.index_fill(-1, torch.tensor(suppressed_ids), -1e9).amax(dim=-1)
    # Each token from llama.cpp is also pocketlm's argmax, within `tolerance`.
    assert (
        len(generated) > 3
        and (max_logits - logits[range(len(generated)), generated]).max() < tolerance
    )


@pytest.mark.parametrize(
    ("name", "text", "flags"),
    [
        ("gpt", "The cat", []),
        ("llama", "The cat", []),
        ("chinese", "春风", []),
        ("chinese", "春风", ["--quantize", "q8_0"]),
    ],
)
def test_trained_runs(serve_model, trained_runs, name, text, flags):
    with serve_model(trained_runs[name], *flags) as post_json:
        assert_same_text(post_json, trained_runs[name], text, tolerance=0.1 if flags else 0.01)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(serve_model, tmp_path, family):
    save_reference_model(family, tmp_path / "model")
    # Qwen's tokenizer applies NFC and llama.cpp does not, so combining accents are excluded.
    with serve_model("model") as post_json:
        assert_same_text(post_json, "model", "The cat sees the dog. " * 6, EDGE_CASE_TEXTS[:3])


def test_a_tuned_chat_model_keeps_its_template_and_stops(serve_model, run_script):
    data = write_records("a.jsonl", [{"question": "Who are you?", "answer": "I am Pocket."}])
    run_script(
        "finetune_lora",
        "--base",
        require_pretrained(SMOLLM_INSTRUCT),
        "--data",
        data,
        "--steps",
        8,
        "--lr",
        1e-3,
    )
    messages = [make_user_message("Who are you?")]
    with serve_model("runs/lora") as post_json:
        assert_same_text(post_json, "runs/lora", "The history of the city begins")
        response = post_json("v1/chat/completions", messages=messages, temperature=0, max_tokens=30)
    prompt = ChatTemplate(load_checkpoint("runs/lora")[1]).encode_prompt(messages)
    assert response["usage"]["prompt_tokens"] == len(prompt)
    assert response["choices"][0]["message"]["content"] == "I am Pocket."
    assert response["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("name", [*SPECIAL_TOKENS, "plain"])
def test_ollama_renders_a_chat_as_transformers_does(serve_with_ollama, tmp_path, name):
    tokenizer, reference = create_chat_tokenizers("qwen2_5" if name == "plain" else name)
    if name == "plain":
        tokenizer.config["chat_template"] = reference.chat_template = PLAIN_TEMPLATE
    (directory := tmp_path / "model").mkdir()
    save_model(directory, make_small_model("llama", tokenizer.vocab_size, 512), tokenizer)
    chat = serve_with_ollama(directory)
    system, answer = (
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "Hello"},
    )
    turns = [make_user_message("Hi"), answer, make_user_message('"Bye" {{ 再见')]
    for messages in turns[:1], turns, [system, *turns, answer, turns[0]]:
        options = {"add_generation_prompt": True, "enable_thinking": False, "tokenize": False}
        expected = reference.apply_chat_template(messages, **options).removesuffix("<think>\n")
        response = chat(messages=messages, _debug_render_only=True)
        assert response["_debug_info"]["rendered_template"] == expected


def test_ollama_answers_and_stops_in_a_second_turn(serve_with_ollama, run_script, trained_runs):
    turns = [make_user_message("cat"), {"role": "assistant", "content": "The dog."}]
    turns += [make_user_message("fox"), {"role": "assistant", "content": "The bird."}]
    flags = ["--data", write_records("a.jsonl", [{"messages": turns}]), "--context", 128]
    run_script("finetune_sft", "--base", trained_runs["llama"], *flags, "--out", "sft")
    chat = partial(serve_with_ollama("sft"), options={"temperature": 0, "repeat_penalty": 1})
    first_answer = chat(messages=turns[:1])["message"]
    response = chat(messages=[turns[0], first_answer, turns[2]])
    prompt = ChatTemplate(load_checkpoint("sft")[1]).encode_prompt(turns[:3])
    assert response["prompt_eval_count"] == len(prompt) and response["done_reason"] == "stop"
    assert [first_answer["content"], response["message"]["content"]] == [" The dog.", " The bird."]


def test_a_head_that_differs_from_the_embedding(serve_model, trained_runs, architecture):
    directory = save_with_distinct_head(trained_runs[architecture], "model")
    with serve_model(directory) as post_json:
        assert_same_text(post_json, directory, "The cat")


def test_llama_cpp_uses_the_stated_sampling_settings(serve_model, trained_runs):
    path = Path(shutil.copytree(trained_runs["llama"], "model"), "generation_config.json")
    path.write_text(json.dumps(dict(temperature=0.25, top_k=7, top_p=0.5, repetition_penalty=1.5)))
    with serve_model("model") as post_json:
        settings = post_json("completion", prompt="The", n_predict=1)["generation_settings"]
    expected = dict(temperature=0.25, top_k=7, top_p=0.5, repeat_penalty=1.5)
    assert {key: settings[key] for key in expected} == expected


def test_special_token_ids_are_kept(run_script, tmp_path):
    gguf = pytest.importorskip("gguf")
    save_reference_model("qwen2", tmp_path / "model")
    edit_json(tmp_path / "model/config.json", bos_token_id=0, pad_token_id=None)
    edit_json(tmp_path / "model/generation_config.json", eos_token_id=[1, 2], pad_token_id=2)
    run_script("export", "--ckpt", "model", "--out", "model.gguf")
    fields = gguf.GGUFReader("model.gguf").fields
    names = ["bos_token_id", "eos_token_id", "eot_token_id", "padding_token_id", "add_bos_token"]
    assert [fields[f"tokenizer.ggml.{name}"].contents() for name in names] == [0, 1, 2, 2, False]
