"""Fine-tune a small model to call agent.py's tools, with conversations generated from templates.

python -m examples.finetune_agent
"""

import argparse
import json
import logging
import random
import re
import sys
import tomllib
from datetime import date
from pathlib import Path
from typing import Any

import pocketlm
from examples.agent import ADAPTER_DIRECTORY, BASE_MODEL, SCHEMAS, Message, call_tool, run_agent

TEMPLATES = tomllib.loads(Path(__file__).with_name("agent_templates.toml").read_text("utf-8"))
DATA_PATH = Path("runs/agent_conversations.jsonl")
TEST_MODULUS = 7  # its multiples occur only in test questions, and other numbers only in training
MIN_DATE_ORDINAL, MAX_DATE_ORDINAL = date(1990, 1, 1).toordinal(), date(2035, 1, 1).toordinal()
PREFIXES = ["", "", "", "", "Quick question: ", "Hi! ", "Please help. ", "I am stuck. "]


def sample_integer(generator: random.Random, split: str, low: int, high: int) -> int:
    while True:
        value = generator.randint(low, high)
        if (value % TEST_MODULUS == 0) == (split == "test"):
            return value


def sample_values(generator: random.Random, split: str, expression: str) -> dict[str, Any]:
    """Return a value for each placeholder of a template."""
    a, b = (sample_integer(generator, split, 2, 10 ** generator.randint(2, 4)) for _ in range(2))
    if "/" in expression:
        b = sample_integer(generator, split, 2, 99)
        a *= b  # so that the quotient is an integer
    elif "-" in expression:
        a, b = max(a, b), min(a, b)
    start = sample_integer(generator, split, MIN_DATE_ORDINAL, MAX_DATE_ORDINAL)
    end = sample_integer(generator, split, start + 1, start + 1500)
    dates = {"start": str(date.fromordinal(start)), "end": str(date.fromordinal(end))}
    c = sample_integer(generator, split, 2, 150)
    return dates | {"days": end - start, "a": a, "b": b, "c": c}


def make_tool_messages(name: str, **arguments: str) -> list[Message]:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": call_tool(name, arguments)},
    ]


def make_task_conversations(split: str, count: int) -> list[list[Message]]:
    """Return conversations of a question, one or two calls with their results, and the answer."""
    generator = random.Random(split)
    tasks = TEMPLATES[split]["tasks"]
    templates = [(expression, question) for expression in tasks for question in tasks[expression]]
    conversations = []
    for index in range(count):
        expression, question = templates[index % len(templates)]
        values = sample_values(generator, split, expression)
        prefix = generator.choice(PREFIXES) if split == "train" else ""
        messages: list[Message] = [{"role": "user", "content": prefix + question.format(**values)}]
        if "{days}" in expression:
            messages += make_tool_messages("count_days", start=values["start"], end=values["end"])
            # A written plan helps the model to decide later whether it needs a second call.
            messages[1]["content"] = f"Plan: {expression.format(**values | {'days': 'days'})}."
        if expression != "{days}":
            messages += make_tool_messages("calculate", expression=expression.format(**values))
        answer = {"role": "assistant", "content": f"The answer is {messages[-1]['content']}."}
        conversations.append([*messages, answer])
    return conversations


def make_training_conversations(task_count: int) -> list[list[Message]]:
    generator = random.Random(0)
    conversations = []
    for messages in make_task_conversations("train", task_count):
        # Copying the calculator's result is learned quickly, so most examples end at its call.
        is_truncated = "calculate" in str(messages) and generator.random() < 0.7
        conversations.append(messages[:-2] if is_truncated else messages)
    no_tool_pairs = list(TEMPLATES["train"]["no_tool"].items())
    for index in range(task_count // 6):
        question, answer = no_tool_pairs[index % len(no_tool_pairs)]
        user_message = {"role": "user", "content": generator.choice(PREFIXES) + question}
        conversations.append([user_message, {"role": "assistant", "content": answer}])
    return conversations


def finetune_adapter(base: str, out: str, steps: int, minutes: float) -> pocketlm.TrainingResult:
    records = [{"messages": m, "tools": SCHEMAS} for m in make_training_conversations(1000)]
    DATA_PATH.parent.mkdir(exist_ok=True)
    DATA_PATH.write_text("".join(json.dumps(record) + "\n" for record in records))
    return pocketlm.finetune_model(
        method="lora",
        base=base,
        data=[DATA_PATH],
        out=out,
        steps=steps,
        minutes=minutes,
        batch_size=5,
        rank=16,
        lr=1e-3,
        warmup=5,
        dropout=0,
        val_share=0.01,
        eval_every=50,
    )


def evaluate_agent(ckpt: str | Path, task_count: int) -> str:
    """Run the agent on the held-out `tasks` and `no_tool` questions, and summarize the results."""
    model = pocketlm.load_model(ckpt)
    solved_count = no_call_count = correct_count = 0
    for question, *_, tool_message, _ in make_task_conversations("test", task_count):
        *_, reply = run_agent(model, question["content"])
        numbers = re.findall(r"-?\d+(?:\.\d+)?", reply["content"].replace(",", ""))
        solved_count += reply["role"] == "assistant" and tool_message["content"] in numbers
    no_tool_pairs = list(TEMPLATES["test"]["no_tool"].items())[:task_count]
    for question, expected in no_tool_pairs:
        reply, *later_messages = run_agent(model, question, max_turns=1)
        no_call_count += not later_messages
        match = re.search(rf"\b{re.escape(expected)}\b", reply["content"], re.IGNORECASE)
        correct_count += not later_messages and match is not None
    return (
        f"{solved_count} of {task_count} tasks solved; {no_call_count} of {len(no_tool_pairs)} "
        f"ordinary questions answered without a call, {correct_count} of them correctly"
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Fine-tune an adapter for examples/agent.py.")
    parser.add_argument("--base", default=BASE_MODEL, help="the model to fine-tune")
    parser.add_argument("--out", default=ADAPTER_DIRECTORY, help="the adapter's directory")
    parser.add_argument("--steps", type=int, default=180, help="optimizer steps")
    parser.add_argument("--minutes", type=float, default=9.5, help="time limit of the training")
    parser.add_argument("--test-tasks", type=int, default=100, help="0 skips the evaluation")
    arguments = parser.parse_args(argv)
    try:
        result = finetune_adapter(arguments.base, arguments.out, arguments.steps, arguments.minutes)
        print(f"Try it: python -m examples.agent --ckpt {arguments.out}", flush=True)
        if arguments.test_tasks > 0:
            for label, ckpt in ("tuned", result.output_directory), ("untuned", arguments.base):
                print(f"{label}: {evaluate_agent(ckpt, arguments.test_tasks)}", flush=True)
    except (pocketlm.UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pocketlm").setLevel(logging.INFO)  # shows the training progress
    main()
