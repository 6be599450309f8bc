"""A tool-calling agent: generate, parse the call, run it, append the result, and repeat.

python -m examples.agent --question "How many days are there from 2024-02-01 to 2024-12-25?"
"""

import argparse
import ast
import inspect
import math
import operator
import sys
from collections.abc import Callable, Iterator
from datetime import date
from pathlib import Path
from typing import Any

import pocketlm

Message = dict[str, Any]

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTER_DIRECTORY = "runs/agent"  # written by examples/finetune_agent.py
MAX_EXPRESSION_LENGTH = 200  # characters; bounds the recursion depth and the size of a product
EXAMPLE_QUESTIONS = [
    "What is 1234 times 567?",
    "I save 15 dollars a day from 2024-01-10 to 2024-06-01. How much do I save?",
    "What is the capital of Kenya?",
]


def compute_power(base: float, exponent: float) -> float:
    math.pow(base, exponent)  # raises OverflowError at once, where 9**9**9 would take minutes
    return base**exponent


OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.Pow: compute_power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def evaluate_node(node: ast.expr) -> float:
    """Model output is untrusted, so only numbers and OPERATORS are evaluated, never with eval."""
    match node:
        case ast.Constant(int(value) | float(value)):
            return value
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            return OPERATORS[type(op)](evaluate_node(operand))
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](evaluate_node(left), evaluate_node(right))
    raise ValueError("expression may contain only numbers, parentheses and + - * / % **")


def calculate(expression: str) -> str:
    """Evaluate arithmetic."""
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise ValueError(f"expression is longer than {MAX_EXPRESSION_LENGTH} characters")
    value = evaluate_node(ast.parse(expression.strip(), mode="eval").body)
    if not math.isfinite(value):
        raise OverflowError("the result is out of range")
    # A float holds integers up to 2**53 exactly, and 15 digits of any other number.
    is_exact = isinstance(value, int) or (value.is_integer() and abs(value) < 2**53)
    return str(int(value)) if is_exact else f"{value:.15g}"


def count_days(start: str, end: str) -> int:
    """Days between ISO dates."""
    return abs((date.fromisoformat(end) - date.fromisoformat(start)).days)


def build_schema(function: Callable[..., Any]) -> dict[str, Any]:
    """Describe a function to the model, as JSON Schema, from its signature and docstring."""
    json_types = {str: "string", int: "integer", float: "number", bool: "boolean"}
    parameters = inspect.signature(function).parameters.values()
    schema = {
        "type": "object",
        "properties": {p.name: {"type": json_types[p.annotation]} for p in parameters},
        "required": [p.name for p in parameters if p.default is p.empty],
    }
    definition = {"name": function.__name__, "description": function.__doc__, "parameters": schema}
    return {"type": "function", "function": definition}


TOOLS: dict[str, Callable[..., Any]] = {"calculate": calculate, "count_days": count_days}
SCHEMAS = [build_schema(function) for function in TOOLS.values()]


def call_tool(name: str, arguments: dict[str, Any]) -> str:
    """Return the tool's result, or an error from which the model can correct its call."""
    if name not in TOOLS:
        return f"error: unknown tool {name!r}; choose from {', '.join(TOOLS)}"
    try:
        return str(TOOLS[name](**arguments))
    except Exception as error:  # the model chose the arguments, so any exception is possible
        return f"error: {type(error).__name__}: {error}"


def run_agent(
    model: pocketlm.LanguageModel, question: str, max_turns: int = 5
) -> Iterator[Message]:
    """Yield each new message. The last is the assistant's answer, unless `max_turns` is reached."""
    messages: list[Message] = [{"role": "user", "content": question}]
    for _ in range(max_turns):
        reply = model.chat(messages, tools=SCHEMAS, temperature=0, max_new_tokens=128)
        yield reply
        results = [call_tool(**call["function"]) for call in reply.get("tool_calls", [])]
        if "<tool_call>" in reply["content"]:  # `chat` leaves a call that it cannot parse as text
            results.append('error: malformed call; write {"name": "...", "arguments": {...}}')
        if not results:
            return
        tool_messages = [{"role": "tool", "content": result} for result in results]
        yield from tool_messages
        messages += [reply, *tool_messages]


def print_message(message: Message) -> None:
    if message["content"]:
        print(f"{message['role']}: {message['content']}")
    for call in message.get("tool_calls", []):
        print(f"call: {call['function']['name']} {call['function']['arguments']}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Answer questions with the help of tools.")
    parser.add_argument("--question", action="append", help="may repeat (default: three examples)")
    parser.add_argument("--ckpt", help=f"default: {ADAPTER_DIRECTORY}, or else {BASE_MODEL}")
    parser.add_argument("--max-turns", type=int, default=5, help="model replies per question")
    arguments = parser.parse_args(argv)
    if arguments.max_turns < 1:
        sys.exit(f"error: --max-turns is {arguments.max_turns}; give at least 1")
    ckpt = arguments.ckpt or ADAPTER_DIRECTORY
    if not (arguments.ckpt or Path(ADAPTER_DIRECTORY, "adapter_config.json").exists()):
        ckpt = BASE_MODEL
        print(f"{ckpt} is untuned; first run: python -m examples.finetune_agent", file=sys.stderr)
    try:
        model = pocketlm.load_model(ckpt)
        for question in arguments.question or EXAMPLE_QUESTIONS:
            print(f"user: {question}")
            for message in run_agent(model, question, arguments.max_turns):
                print_message(message)
            if message["role"] == "tool":
                print(f"No answer within --max-turns {arguments.max_turns}.")
            print()
    except pocketlm.UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
