import json
import os
import random
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import pocketlm
from examples import agent, compare_runs, distill, finetune_agent, grpo, rag, reasoning
from helpers import (
    EDGE_CASE_TEXTS,
    ROOT,
    make_random_texts,
    read_metric,
    require_data_file,
    require_pretrained,
    write_records,
)
from pocketlm.tokenization.messages import parse_response

NOTEBOOK = ROOT / "examples" / "tutorial.ipynb"
# A note, and a query that inflects one of its words or is a substring of an unspaced phrase.
QUERIES_BY_NOTE = {
    "A hedgehog sleeps through the winter.": "HEDGEHOGS",
    "Die Prüfung findet im Hauptgebäude statt.": "Prüfungen",
    "Библиотека закрывается вечером.": "библиотеки",
    "ذهبت إلى المستشفى صباحا": "والمستشفى",
    "परीक्षा सोमवार को होगी।": "परीक्षा कब है?",
    "我们用GPU训练模型。": "训练",
    "明日はコーヒーをのみます。": "コーヒー",
    "แมวชอบกินปลาทุกวัน": "กินปลา",
    "도서관은 아홉시에 닫습니다.": "도서관은 언제?",
}


@pytest.fixture
def notes_directory(tmp_path):
    (directory := tmp_path / "notes").mkdir()
    for index, note in enumerate(QUERIES_BY_NOTE):
        (directory / f"{index}.txt").write_text(note, encoding="utf-8")
    return directory


def test_examples_import_only_the_public_api():
    for path in (ROOT / "examples").glob("*.py"):
        names = re.findall(r"\bpocketlm\.(\w+)", path.read_text(encoding="utf-8"))
        assert set(names) <= set(pocketlm.__all__), path


def test_bm25_scores_equal_bm25s():
    bm25s = pytest.importorskip("bm25s")
    corpus = [rag.tokenize_text(text) for text in make_random_texts(200) + EDGE_CASE_TEXTS]
    index, reference = rag.BM25(corpus), bm25s.BM25(k1=rag.K1, b=rag.B, method="lucene")
    reference.index(corpus, show_progress=False)
    for text in make_random_texts(50, seed=1):
        query = rag.tokenize_text(text + " the the unseen")
        expected = reference.get_scores(query)
        np.testing.assert_allclose(index.compute_scores(query), expected, rtol=1e-5)


@pytest.mark.parametrize("language", ["en", "zh"])
def test_retrieval_on_xquad(language, tmp_path):
    articles = json.loads(require_data_file(f"xquad.{language}.json").read_bytes())["data"]
    questions = []
    for index, paragraph in enumerate(p for article in articles for p in article["paragraphs"]):
        (path := tmp_path / f"{index}.txt").write_text(paragraph["context"], encoding="utf-8")
        questions += [(str(path), item["question"]) for item in paragraph["qas"]]
    retriever = rag.Retriever(pocketlm.read_documents(tmp_path))
    is_found = [
        source in [hit["source"] for hit in retriever.find_hits(question)[:3]]
        for source, question in questions
    ]
    assert len(is_found) == 1190 and np.mean(is_found) >= 0.95


def test_chunks_overlap_and_cover_the_text():
    generator = random.Random(0)
    for space_probability in 0, 0.003, 0.2:
        for length in 1, rag.CHUNK_LENGTH, rag.CHUNK_LENGTH + 1, 5000:
            text = "".join(
                " " if generator.random() < space_probability else chr(0x4E00 + index)
                for index in range(length)
            )
            chunks = list(rag.split_into_chunks(text))
            assert all(len(chunk) <= rag.CHUNK_LENGTH and chunk in text for chunk in chunks)
            for start in range(length):
                assert any(text[start : start + 100] in chunk for chunk in chunks)


def test_retrieve_only_prints_one_line_per_question(run_script, notes_directory):
    questions = [*QUERIES_BY_NOTE.values(), "gpu", "winding xyzzy", "?!", ""]
    flags = [f"--question={question}" for question in questions]
    result = run_script("examples.rag", "--documents", notes_directory, "--retrieve-only", *flags)
    *hit_lists, gpu_hits, unrelated, punctuation, empty = map(
        json.loads, result.stdout.splitlines()
    )
    assert [hits[0]["text"] for hits in hit_lists] == list(QUERIES_BY_NOTE)
    assert [hit["source"] for hit in gpu_hits] == [str(notes_directory / "5.txt")]
    assert unrelated == punctuation == empty == []


def test_rag_defaults_to_our_docs_and_standard_input(run_script):
    hits = json.loads(run_script("examples.rag", "--retrieve-only", stdin="\nLoRA rank\n").stdout)
    assert [list(hit) for hit in hits] == [["source", "text", "score"]] * 5
    assert hits == sorted(hits, key=lambda hit: -hit["score"])
    assert all(hit["source"].endswith(".md") for hit in hits)


def test_rag_lists_its_sources_or_reports_no_match(run_script, notes_directory, trained_runs):
    flags = ["--documents", notes_directory, "--ckpt", trained_runs["llama"]]
    result = run_script("examples.rag", *flags, "--question", "the", "--question", "xyzzy")
    assert result.stdout.splitlines()[-2:] == [
        f"Sources: {notes_directory / '0.txt'}",
        "Nothing in the documents matches the question.",
    ]


def test_rag_prompt_fits_the_context(trained_runs, text_file):
    model = pocketlm.load_model(trained_runs["llama"])
    hits = rag.Retriever(pocketlm.read_documents(text_file)).find_hits("cat")
    [hit] = rag.fit_to_context(model, "cat", hits)
    assert hit["text"] and hits[0]["text"].startswith(hit["text"])
    assert model.count_tokens(rag.build_messages("cat", [hit])) < model.config.context
    with pytest.raises(pocketlm.UserError, match="question is too long"):
        rag.fit_to_context(model, "cat? " * 100, hits)


def test_rag_names_the_files_and_keys_that_it_skips(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "slides.pdf").write_bytes(b"%PDF-1.7")
    write_records(tmp_path / "notes" / "a.jsonl", [{"title": "Exam", "text": "It is on Monday."}])
    flags = ["--documents", tmp_path / "notes", "--retrieve-only", "--question", "Monday"]
    command = [sys.executable, "-m", "examples.rag", *flags]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "slides.pdf" in result.stderr and "Unused keys: title" in result.stderr
    assert len(json.loads(result.stdout)) == 1


def test_rag_accepts_the_flag_that_its_error_advises(run_script, run_expecting_error):
    write_records("a.jsonl", [{"heading": "Exam", "body": "It is on Monday."}])
    command = ["examples.rag", "--documents", "a.jsonl", "--retrieve-only", "--question", "exam"]
    assert "--columns text=KEY" in run_expecting_error(*command)
    [hit] = json.loads(run_script(*command, "--columns", "text=heading,body").stdout)
    assert hit["text"].strip() == "Exam\nIt is on Monday."


def test_rag_answers_its_documented_question_without_looping(run_script):
    require_pretrained(rag.DEFAULT_MODEL)
    page = (ROOT / "docs" / "examples.md").read_text(encoding="utf-8")
    [(documents, question)] = re.findall(r'--documents (\S+) --question "([^"]*)"\n', page)
    output = run_script("examples.rag", "--documents", ROOT / documents, "--question", question)
    words = output.stdout.partition("\nSources:")[0].split()
    trigram_counts = Counter(zip(words, words[1:], words[2:], strict=False))
    assert len(words) > 3 and max(trigram_counts.values()) <= 2


def test_errors_are_one_line(run_expecting_error, tmp_path):
    (tmp_path / "blank.txt").write_text(" \n")
    assert "absent" in run_expecting_error("examples.rag", "--documents", "absent")
    assert "whitespace" in run_expecting_error("examples.rag", "--documents", "blank.txt")
    assert "--max-turns" in run_expecting_error("examples.agent", "--max-turns", 0)
    assert str(tmp_path) in run_expecting_error("examples.agent", "--ckpt", tmp_path)
    assert "--steps" in run_expecting_error("examples.finetune_agent", "--steps", 0)
    for script in "examples.reasoning", "examples.grpo", "examples.distill":
        assert "--steps" in run_expecting_error(script, "--steps", 0)
        assert "--out" in run_expecting_error(script, "--out", tmp_path)
    assert "--data" in run_expecting_error("examples.distill", "--data", "blank.txt")
    assert "settings.json" in run_expecting_error("examples.compare_runs", "absent")


def format_call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def run_scripted_agent(*responses, max_turns=5):
    """Return the agent's messages, and the last conversation that the model received."""
    conversations = []

    def chat(messages, tools, **keywords):
        conversations.append(list(messages))
        return parse_response(responses[len(conversations) - 1], has_tools=bool(tools))

    messages = list(agent.run_agent(SimpleNamespace(chat=chat), "question", max_turns))
    return messages, conversations[-1]


def get_tool_results(messages):
    return [message["content"] for message in messages if message["role"] == "tool"]


def test_agent_returns_each_result_to_the_model():
    messages, conversation = run_scripted_agent(
        format_call("count_days", start="2024-02-01", end="2024-03-01"),
        format_call("calculate", expression="29 * 3") + format_call("calculate", expression="1/4"),
        "87",
    )
    assert get_tool_results(conversation) == ["29", "87", "0.25"]
    assert messages == [*conversation[1:], {"role": "assistant", "content": "87"}]


@pytest.mark.parametrize(
    "response, expected",
    [
        ("<tool_call>{not json}</tool_call>", "malformed call"),
        ('<tool_call>{"name": "calculate", "argu', "malformed call"),
        ('<tool_call>{"name": "calculate", "arguments": [1]}</tool_call>', "malformed call"),
        (format_call("get_weather"), "unknown tool 'get_weather'"),
        (format_call("calculate", formula="1"), "formula"),
        (format_call("calculate", expression=None), "TypeError"),
        (format_call("count_days", start="2024-02-30", end="2024-03-01"), "ValueError"),
    ],
)
def test_agent_returns_an_invalid_call_as_an_error(response, expected):
    messages, conversation = run_scripted_agent(response, "Sorry.")
    [result] = get_tool_results(conversation)
    assert result.startswith("error: ") and expected in result
    assert messages[-1]["content"] == "Sorry."


def test_agent_stops_at_max_turns():
    messages, _ = run_scripted_agent(*[format_call("calculate", expression="1")] * 9, max_turns=3)
    assert [message["role"] for message in messages] == ["assistant", "tool"] * 3


def test_calculator_follows_python_arithmetic():
    expected = {" 2 + 3 * -4": "-10", "2**64": str(2**64), "0.1 + 0.2": "0.3", "+7 % 4 / 3": "1"}
    assert {expression: agent.calculate(expression) for expression in expected} == expected


def test_calculator_keeps_every_significant_digit():
    assert agent.calculate("12345678901234/2") == "6172839450617"
    assert agent.calculate("12345678901235/2") == "6172839450617.5"
    generator = random.Random(0)
    for _ in range(100):
        quotient, divisor = generator.randrange(2**53), generator.randint(1, 1000)
        assert agent.calculate(f"{quotient * divisor} / {divisor}") == str(quotient)


@pytest.mark.parametrize(
    "expression",
    [
        "9**9**9**9",
        "(10**300)**300",
        "*".join(["9**300"] * 25),
        "(-8)**0.5",
        "1e308 * 10",
        "1 / 0",
        "1 << 10**12",
        "'a' * 10**12",
        "-" * 10_000 + "1",
        "open('created.txt', 'w')",
        "(1).__class__",
        "",
    ],
    ids=lambda expression: expression[:20],
)
def test_calculator_rejects_unsafe_input(expression, tmp_path):
    assert agent.call_tool("calculate", {"expression": expression}).startswith("error: ")
    assert not list(tmp_path.iterdir())


def test_schemas_equal_those_of_transformers():
    utilities = pytest.importorskip("transformers.utils")

    def repeat_text(text: str, count: int = 2, scale: float = 1.0, upper: bool = False):
        """Repeat a text.

        Args:
            text: a
            count: b
            scale: c
            upper: d
        """

    expected = utilities.get_json_schema(repeat_text)["function"]["parameters"]
    for parameter in expected["properties"].values():
        del parameter["description"]
    assert agent.build_schema(repeat_text)["function"]["parameters"] == expected


def test_held_out_tasks_share_no_phrasing_or_value_with_training():
    value_pattern = re.compile(r"\d{4}-\d\d-\d\d|\d+")
    training = [
        messages[0]["content"] for messages in finetune_agent.make_task_conversations("train", 1000)
    ]
    test_tasks = finetune_agent.make_task_conversations("test", 100)
    training_values = set(value_pattern.findall("\n".join(training)))
    training_phrasings = value_pattern.sub("#", "\n".join(training))
    for question, *messages in test_tasks:
        assert not training_values & set(value_pattern.findall(question["content"]))
        assert value_pattern.sub("#", question["content"]) not in training_phrasings
        assert all(result.isdigit() for result in get_tool_results(messages))
    assert {len(get_tool_results(messages)) for messages in test_tasks} == {1, 2}
    templates = finetune_agent.TEMPLATES
    assert not templates["train"]["no_tool"].keys() & templates["test"]["no_tool"].keys()


def test_finetune_agent_writes_the_default_adapter(run_script, text_file):
    size = {"layers": 1, "width": 32, "heads": 2, "context": 1024, "batch_size": 1, "steps": 1}
    base = pocketlm.train_model(data=[text_file], **size).output_directory
    result = run_script("examples.finetune_agent", "--base", base, "--steps", 1, "--test-tasks", 1)
    assert "\ntuned: 0 of 1 tasks solved" in result.stdout and "\nuntuned: 0 of 1" in result.stdout
    result = run_script("examples.agent", "--question", "Hello!")
    assert result.stdout.startswith("user: Hello!\n") and "untuned" not in result.stderr


def test_held_out_problems_are_never_trained_on():
    test_problems = {*reasoning.make_problems("test", 5000), reasoning.EXAMPLE_PROBLEM}
    for split in "train", "validation":
        problems = reasoning.make_problems(split, 20_000)
        assert test_problems.isdisjoint(problems + [(b, a) for a, b in problems])
    assert reasoning.get_split(reasoning.EXAMPLE_PROBLEM) == "test"


def test_each_chain_of_thought_is_valid_arithmetic():
    for problem in [(100, 100), (999, 999), *reasoning.make_problems("train", 200)]:
        answer = reasoning.format_answer(problem, show_work=True)
        columns = re.findall(r"(\d)\+(\d)\+(\d)=(\d)(\d)", answer)[::-1]
        first, second, carries_in, carries_out, digits = map("".join, zip(*columns, strict=True))
        assert (int(first), int(second)) == problem and carries_in == carries_out[1:] + "0"
        assert int(carries_out[0] + digits) == sum(problem)
        assert reasoning.is_correct(problem, answer)
        assert not any(reasoning.is_correct(problem, t) for t in ("", answer + "0", answer[:-1]))


@pytest.fixture(scope="module")
def reasoning_run(run_script, tmp_path_factory):
    """A run that has learned the form of an answer, but not yet the sums."""
    directory = tmp_path_factory.mktemp("reasoning")
    with pytest.MonkeyPatch.context() as context:
        context.setattr(reasoning, "BATCH_SIZE", 4)
        context.setattr(reasoning, "TEST_PROBLEM_COUNT", 8)
        flags = "--steps", 80, "--equal-tokens", "--out", directory
        output = run_script("examples.reasoning", *flags).stdout
    answer, direct_answer = re.findall(r"What is 347 \+ 585\? (.*)", output)
    return SimpleNamespace(
        directory=directory, output=output, answer=answer, direct_answer=direct_answer
    )


def test_reasoning_compares_two_models_at_equal_tokens(reasoning_run):
    assert re.fullmatch(r"(\d\+\d\+\d=\d\d,?)+ so \d+", reasoning_run.answer)
    assert reasoning_run.direct_answer.isdigit()
    step_counts = re.findall(r"after (\d+) steps: \S+% of 8 unseen", reasoning_run.output)
    model = pocketlm.load_model(reasoning_run.directory)
    assert len(model.tokenizer.encode("347 585")) == 7  # one token per digit
    token_counts = []
    for show_work, steps in zip([True, False], step_counts, strict=True):
        records = [reasoning.make_record(reasoning.EXAMPLE_PROBLEM, show_work)]
        base = reasoning_run.directory
        [example] = pocketlm.finetune_model("sft", base=base, records=records, dry_run=True)
        token_counts.append(int(steps) * example["token_count"])
    assert token_counts[0] == pytest.approx(token_counts[1], rel=0.005)


def test_reasoning_run_answers_each_turn_of_a_chat(reasoning_run, run_script):
    flags = "--ckpt", reasoning_run.directory, "--chat", "--temperature", 0
    output = run_script("sample", *flags, stdin="What is 347 + 585?\n" * 2).stdout
    assert output.splitlines() == [reasoning_run.answer] * 2


def test_reasoning_run_answers_in_llama_cpp(reasoning_run):
    pytest.importorskip("gguf")
    if not shutil.which("llama-completion"):
        pytest.skip("needs llama.cpp's llama-completion on the PATH")
    path = pocketlm.export_model(ckpt=reasoning_run.directory, out="adder.gguf")
    flags = "--jinja --conversation --single-turn --no-display-prompt --temp 0 -n 40 -t 1".split()
    command = ["llama-completion", "-m", path, *flags, "-p", "What is 347 + 585?"]
    output = subprocess.run(command, input="", capture_output=True, text=True, timeout=60).stdout
    assert output.strip() == f"{reasoning_run.answer} [end of text]"


@pytest.mark.parametrize("weight_noise", [0.0, 0.01])
def test_grpo_loss_and_gradients_equal_trl(reasoning_run, weight_noise, monkeypatch):
    """The noise stands for updates since the sampling, after which some ratios are clipped."""
    trl, datasets = map(pytest.importorskip, ["trl", "datasets"])
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    model = pocketlm.load_model(reasoning_run.directory, device="cpu")
    module, group_size = model.module, 4
    prompts = [
        "Instruction: What is 347 + 585?\nOutput:",
        "Instruction: 1 + 2?\nOutput:",
        "Output:",
    ]
    completions = model.complete(
        prompts, num_samples=group_size, max_new_tokens=36, seed=0, **grpo.SAMPLING
    )
    assert len({len(completion.token_ids) for completion in completions}) > 1
    rewards = [1.0, 0.0, 0.0, 0.0, 0.5, -2.0, 3.0, 0.0, 1.0, 1.0, 1.0, 1.0]
    rollout = {
        "prompt_ids": [completion.prompt_token_ids for completion in completions],
        "completion_ids": [completion.token_ids for completion in completions],
        "logprobs": None,  # TRL computes its own
    }
    rows = [{"prompt": prompt} for prompt in prompts for _ in range(group_size)]
    trainer = trl.GRPOTrainer(
        str(reasoning_run.directory),
        reward_funcs=lambda **_: rewards,
        rollout_func=lambda *_: dict(rollout),
        train_dataset=datasets.Dataset.from_list(rows),
        args=trl.GRPOConfig(
            per_device_train_batch_size=len(rows),
            num_generations=group_size,
            num_iterations=grpo.UPDATES_PER_BATCH,
            use_cpu=True,
            bf16=False,
            report_to=[],
        ),
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions(rows)

    reference = {k.removeprefix("model."): w for k, w in trainer.model.named_parameters()}
    torch.manual_seed(0)
    for name, weight in module.named_parameters():
        weight.data += weight_noise * torch.randn_like(weight)
        reference[name].data.copy_(weight)
    expected_loss = trainer.compute_loss(trainer.model, batch)
    expected_loss.backward()
    assert (trainer._metrics["train"]["clip_ratio/region_mean"][-1] > 0) == (weight_noise > 0)

    advantages = grpo.compute_advantages(torch.tensor(rewards).view(-1, group_size))
    loss = grpo.compute_loss(module, completions, advantages)
    loss.backward()
    torch.testing.assert_close(loss, expected_loss, atol=1e-5, rtol=0)
    for name, weight in module.named_parameters():
        assert weight.grad.abs().max() > 1e-4
        torch.testing.assert_close(weight.grad, reference[name].grad, atol=1e-5, rtol=1e-4)


def test_grpo_raises_a_replaced_reward(reasoning_run, monkeypatch):
    monkeypatch.setattr(grpo, "compute_reward", lambda problem, answer: answer.count("7"))
    monkeypatch.setattr(grpo, "PROMPT_COUNT", 2)
    monkeypatch.setattr(grpo, "LEARNING_RATE", 1e-3)
    model = pocketlm.load_model(reasoning_run.directory)
    rewards = grpo.train_policy(model, steps=8, seed=0)["mean reward"]
    assert rewards[-1] > 1.5 * rewards[0]


def test_grpo_runs_without_an_earlier_command(run_script, monkeypatch):
    monkeypatch.setattr(reasoning, "TEST_PROBLEM_COUNT", 8)
    monkeypatch.setattr(grpo, "compute_reward", lambda problem, answer: len(answer))
    output = run_script("examples.grpo", "--sft-steps", 2, "--steps", 1).stdout
    assert "step 1: mean reward" in output and "% before" in output
    assert Path("runs/grpo/reward.png").read_bytes().startswith(b"\x89PNG")
    initial, final = (pocketlm.load_model(f"runs/grpo/{name}") for name in ("initial", "final"))
    assert not torch.equal(initial.module.lm_head.weight, final.module.lm_head.weight)
    assert initial.count_tokens(conversation := reasoning.make_conversation((123, 456))) == 17
    assert final.count_tokens(conversation) == 17  # the chat template is saved too


@pytest.mark.parametrize("temperature", [1.0, 3.0])
def test_distillation_loss_is_the_scaled_kl_divergence(temperature, monkeypatch):
    monkeypatch.setattr(distill, "TEMPERATURE", temperature)
    logits = 3 * torch.randn(2, 20, 50, generator=torch.Generator().manual_seed(0))
    student, teacher = (torch.distributions.Categorical(logits=x / temperature) for x in logits)
    expected = torch.distributions.kl_divergence(teacher, student).mean() * temperature**2
    torch.testing.assert_close(distill.compute_distillation_loss(*logits), expected)


@pytest.mark.parametrize("teacher_weight", [0.0, 0.9])
def test_distill_students_differ_only_by_the_teacher(
    teacher_weight, run_script, text_file, monkeypatch
):
    monkeypatch.setattr(distill, "TEACHER_WEIGHT", teacher_weight)
    flags = "--data", text_file, "--teacher-steps", 3, "--steps", 3
    output = run_script("examples.distill", *flags).stdout
    alone, distilled = map(float, re.findall(r"step 3: validation loss (\S+)", output))
    assert (alone == distilled) == (teacher_weight == 0)
    _, val_text = distill.read_texts([text_file])
    saved_loss = pocketlm.evaluate_model(ckpt="runs/distill/student", texts=[val_text])["loss"]
    assert saved_loss == pytest.approx(distilled, abs=1e-3)
    assert Path("runs/distill/loss.png").read_bytes().startswith(b"\x89PNG")


def test_notebook_is_stored_without_outputs():
    cells = [c for c in json.loads(NOTEBOOK.read_bytes())["cells"] if c["cell_type"] == "code"]
    assert cells and not any(cell["outputs"] or cell["execution_count"] for cell in cells)


def test_notebook_executes(tmp_path, monkeypatch):
    nbclient, nbformat, _ = map(pytest.importorskip, ["nbclient", "nbformat", "ipykernel"])
    monkeypatch.setenv("POCKETLM_TUTORIAL_STEPS", "2")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, startup_timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3
    assert "--- width, after fine-tuning" in "".join(output.get("text", "") for output in outputs)


def test_compare_runs_prints_a_table_and_plots(run_script, trained_runs, tmp_path):
    directories = [trained_runs["gpt"], trained_runs["llama"]]
    output = run_script("examples.compare_runs", *directories).stdout
    header, *rows = (re.split(r"  +", line) for line in output.splitlines())
    assert not {"out", "layers"} & set(header)
    for directory, row in zip(directories, rows, strict=True):
        cells = dict(zip(header, row, strict=True))
        assert cells["model"] == directory.name and float(cells["seconds"]) > 0
        assert cells["best loss"] == f"{min(read_metric(directory, 'val_loss')):.4f}"
        assert cells["bits/byte"] == f"{min(read_metric(directory, 'bits_per_byte')):.4f}"
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")
    figure = compare_runs.plot_curves([*map(compare_runs.read_run, directories)])
    curves = [list(line.get_ydata()) for line in figure.axes[1].lines]
    assert curves == [read_metric(directory, "bits_per_byte") for directory in directories]


def test_compare_runs_accepts_a_run_without_an_evaluation(run_script, trained_runs, tmp_path):
    shutil.copy(trained_runs["gpt"] / "settings.json", tmp_path)
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "train_loss": 5.0}\n{"step": 2, "tra')
    output = run_script("examples.compare_runs", ".", trained_runs["gpt"]).stdout
    assert output.splitlines()[1].split()[:4] == [".", "-", "-", "-"]
