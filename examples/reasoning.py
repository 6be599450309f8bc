"""Train a model from scratch to add two numbers, with and without a chain of thought.

python -m examples.reasoning

A transformer spends a fixed amount of computation on each token, and the first digit of a sum
depends on every carry. A model that writes out the columns first needs only one small sum per
token (Nye et al. 2021, "Show Your Work: Scratchpads for Intermediate Computation").
"""

import argparse
import random
import sys
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pocketlm

Problem = tuple[int, int]  # the two addends, of three digits each
Record = dict[str, str]

EXAMPLE_PROBLEM = 347, 585
BATCH_SIZE = 32
MAX_ANSWER_TOKENS = 40
TEST_PROBLEM_COUNT = 500


def get_split(problem: Problem) -> str:
    """Assign a problem to a split by its hash, so that a + b and b + a are in the same one."""
    bucket = zlib.crc32(str(sorted(problem)).encode()) % 10
    return {8: "test", 9: "validation"}.get(bucket, "train")


def make_problems(split: str, count: int, seed: int = 0) -> list[Problem]:
    generator = random.Random(seed)
    problems: list[Problem] = []
    while len(problems) < count:
        problem = generator.randint(100, 999), generator.randint(100, 999)
        if get_split(problem) == split:
            problems.append(problem)
    return problems


def format_question(problem: Problem) -> str:
    return f"What is {problem[0]} + {problem[1]}?"


def format_answer(problem: Problem, show_work: bool) -> str:
    """347 + 585 gives "932", or "7+5+0=12,4+8+1=13,3+5+1=09 so 932": digit + digit + carry."""
    columns, carry = [], 0
    for place_value in 1, 10, 100:
        first, second = (addend // place_value % 10 for addend in problem)
        column_sum = first + second + carry
        columns.append(f"{first}+{second}+{carry}={column_sum:02}")
        carry = column_sum // 10
    return f"{','.join(columns)} so {sum(problem)}" if show_work else str(sum(problem))


def make_record(problem: Problem, show_work: bool) -> Record:
    return {"instruction": format_question(problem), "output": format_answer(problem, show_work)}


def make_conversation(problem: Problem) -> list[dict[str, str]]:
    return [{"role": "user", "content": format_question(problem)}]


def is_correct(problem: Problem, answer: str) -> bool:
    """Only the last word counts, whatever precedes it."""
    return answer.split()[-1:] == [str(sum(problem))]


def create_base_model(output_directory: Path, seed: int) -> Path:
    """Write a tokenizer and a LLaMA with random weights: one step at a negligible learning rate."""
    # BPE learns its merges from this text. Words become single tokens, and digits stay apart.
    words = "Instruction: What is + ?\nOutput: so\n" * 100
    return pocketlm.train_model(
        texts=[words],
        out=output_directory,
        layers=2,
        width=96,
        heads=4,
        mlp_width=192,
        context=64,
        merges=50,
        tied_head=False,
        steps=1,
        lr=1e-9,
        val_share=0,
        seed=seed,
    ).output_directory


def train_adder(
    output_directory: Path, steps: int, show_work_fraction: float, seed: int
) -> pocketlm.LanguageModel:
    """Train on new problems at every step, with the loss on the answers only."""
    generator = random.Random(seed)

    def make_records(split: str, count: int) -> list[Record]:
        problems = make_problems(split, count, seed)
        return [make_record(p, generator.random() < show_work_fraction) for p in problems]

    with TemporaryDirectory() as base_directory:
        pocketlm.finetune_model(
            "sft",
            base=create_base_model(Path(base_directory), seed),
            records=make_records("train", steps * BATCH_SIZE),
            val_records=make_records("validation", 100),
            out=output_directory,
            steps=steps,
            batch_size=BATCH_SIZE,
            optimizer="muon",
            lr=0.01,
            beta1=0.8,
            weight_decay=0.1,
            eval_every=steps,
            seed=seed,
        )
    return pocketlm.load_model(output_directory)


def measure_accuracy(model: pocketlm.LanguageModel, **sampling: Any) -> float:
    problems = make_problems("test", TEST_PROBLEM_COUNT)
    conversations = [make_conversation(problem) for problem in problems]
    answers = model.generate(conversations, max_new_tokens=MAX_ANSWER_TOKENS, **sampling)
    return sum(map(is_correct, problems, answers)) / len(problems)


def count_example_tokens(model: pocketlm.LanguageModel, show_work: bool) -> int:
    """Count the prompt, the answer and the end-of-text token."""
    answer_ids = model.tokenizer.encode(" " + format_answer(EXAMPLE_PROBLEM, show_work))
    return model.count_tokens(make_conversation(EXAMPLE_PROBLEM)) + len(answer_ids) + 1


def print_result(label: str, model: pocketlm.LanguageModel) -> None:
    accuracy = measure_accuracy(model, temperature=0)
    conversation = make_conversation(EXAMPLE_PROBLEM)
    answer = model.generate(conversation, temperature=0, max_new_tokens=MAX_ANSWER_TOKENS)
    print(f"{label}: {accuracy:.1%} of {TEST_PROBLEM_COUNT} unseen problems correct")
    print(f"  {format_question(EXAMPLE_PROBLEM)} {answer}", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Teach a model to add, column by column.")
    parser.add_argument("--out", type=Path, default="runs/reasoning", help="run directory")
    parser.add_argument("--steps", type=int, default=200, help="optimizer steps")
    parser.add_argument("--equal-tokens", action="store_true", help="compare at equal tokens")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the problems")
    arguments = parser.parse_args(argv)
    if arguments.steps < 1:
        sys.exit(f"error: --steps is {arguments.steps}; give at least 1")
    try:
        print("Training two models", flush=True)
        model = train_adder(arguments.out, arguments.steps, 1.0, arguments.seed)
        print_result(f"With a chain of thought, after {arguments.steps} steps", model)

        steps = arguments.steps
        if arguments.equal_tokens:  # direct answers are shorter, so they get more optimizer steps
            ratio = count_example_tokens(model, True) / count_example_tokens(model, False)
            steps = round(steps * ratio)
        with TemporaryDirectory() as directory:
            label = f"Without one, after {steps} steps"
            print_result(label, train_adder(Path(directory), steps, 0.0, arguments.seed))
        print(f"Try it: python sample.py --ckpt {arguments.out} --chat")
    except pocketlm.UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
