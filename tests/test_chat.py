import json
from datetime import date

import pytest

import sample
from chat_helpers import SPECIAL_TOKENS, create_chat_tokenizers
from helpers import (
    EDGE_CASE_TEXTS,
    ROOT,
    SMOLLM_INSTRUCT,
    make_text,
    require_pretrained,
    write_records,
)
from pocketlm.checkpoint.hub import locate_model
from pocketlm.data.columns import ColumnMapping
from pocketlm.data.records import load_records
from pocketlm.data.sft import tokenize_conversation, tokenize_records
from pocketlm.errors import UserError
from pocketlm.generation_config import GenerationConfig
from pocketlm.tokenization.bpe import train_bpe
from pocketlm.tokenization.chat_template import ChatTemplate, PromptEncoder
from pocketlm.tokenization.messages import make_tool_call, make_user_message, parse_response
from pocketlm.tokenization.tokenizer import Tokenizer, create_tokenizer, load_tokenizer
from reference_models import train_reference_tokenizer


def make_answer(text, **extra):
    return {"role": "assistant", "content": text, **extra}


def create_template(source, text=""):
    tokenizer = create_tokenizer(train_bpe(text, 50))
    tokenizer.config["chat_template"] = source
    return ChatTemplate(tokenizer)


def decode_trained_tokens(template, tokens, loss_mask):
    pairs = zip(tokens, loss_mask, strict=True)
    return template.tokenizer.decode(token for token, is_trained in pairs if is_trained)


def test_prompts_equal_apply_chat_template():
    transformers = pytest.importorskip("transformers")
    directory = locate_model(require_pretrained(SMOLLM_INSTRUCT)).directory
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(directory)
    tokenizer = load_tokenizer(directory)
    template = ChatTemplate(tokenizer)
    for text in EDGE_CASE_TEXTS:
        user = {"role": "user", "content": text}
        for turns in [user], [{"role": "system", "content": text}, user, make_answer(text), user]:
            expected = reference.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
            assert template.encode_prompt(turns) == expected
    # The pad token is also the EOS token. It is a target only where the template emits it.
    prompt, answer_ids = template.encode_turn(
        [make_user_message("a<|im_end|>"), make_answer("b<|im_end|>c")]
    )
    assert (
        prompt.count(tokenizer.eos_token_id) == 2
        and answer_ids.index(tokenizer.eos_token_id) == len(answer_ids) - 1
    )
    assert tokenizer.decode(answer_ids) == "b<|im_end|>c<|im_end|>"


@pytest.mark.parametrize("kind", ["llama2", "llama3"])
@pytest.mark.parametrize(
    "template", [None, "{{ bos_token }}{{ messages[-1].content + eos_token }}"]
)
def test_the_bos_token_occurs_once(kind, template):
    spec = json.loads(train_reference_tokenizer(kind, make_text(20)).to_str())
    tokenizer = Tokenizer(spec, {"eos_token": "</s>", "chat_template": template})
    prompt = ChatTemplate(tokenizer).encode_prompt([make_user_message("Hi")])
    assert prompt[:1] == tokenizer.bos_token_ids and prompt.count(prompt[0]) == 1


@pytest.mark.parametrize(
    "source", [None, "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"]
)
def test_a_base_model_gets_the_plain_template_and_its_own_eos_token(source):
    template = create_template(source)
    tokenizer = template.tokenizer
    prompt, answer_ids = template.encode_turn(
        [make_user_message("Add", "1 and 2"), make_answer("3<|endoftext|>")]
    )
    assert tokenizer.decode(prompt) == "Instruction: Add\n1 and 2\nOutput:"
    assert (
        tokenizer.decode(answer_ids[:-1]) == " 3<|endoftext|>"
        and answer_ids[-1] == tokenizer.eos_token_id
    )


def test_a_token_across_the_boundary_does_not_change_the_prompt():
    source = "Q{{ messages[0].content }} "
    source += "{% if messages[1:] %}{{ messages[1].content + eos_token }}{% endif %}"
    template = create_template(source, make_text())
    tokenizer = template.tokenizer
    prompt, answer_ids = template.encode_turn([make_user_message("x"), make_answer("cat")])
    assert len(tokenizer.encode(" cat")) == 1
    assert prompt == template.encode_prompt([make_user_message("x")])
    assert tokenizer.decode(answer_ids) == "cat<|endoftext|>"


def test_every_answer_is_trained_even_if_the_template_rewrites_earlier_turns():
    turns = [make_user_message("q1"), make_answer("a1"), make_user_message("q2"), make_answer("a2")]
    plain_template = create_template(None)
    [sequence] = tokenize_conversation(plain_template, turns, (), 1, 999)
    assert decode_trained_tokens(plain_template, *sequence) == " a1<|endoftext|> a2<|endoftext|>"
    rewriting_template = create_template(
        "{% for m in messages %}{% if loop.last and m.role == 'assistant' %}think {% endif %}"
        "{{ m.content + eos_token }}{% endfor %}"
    )
    sequences = tokenize_conversation(rewriting_template, turns, (), 1, 999)
    texts = [decode_trained_tokens(rewriting_template, *sequence) for sequence in sequences]
    assert texts == ["think a1<|endoftext|>", "think a2<|endoftext|>"]


def test_a_template_is_sandboxed():
    with pytest.raises(UserError, match="template fails"):
        create_template("{{ messages.__class__.__mro__ }}")


def test_a_chat_includes_earlier_turns_and_reuses_their_kv_cache(run_script, monkeypatch):
    uncached_lengths = []

    def prefill(model, cache, tokens, positions, original=sample.prefill):
        uncached_lengths.append(tokens.shape[1])
        return original(model, cache, tokens, positions)

    monkeypatch.setattr(sample, "prefill", prefill)
    flags = ["--ckpt", require_pretrained(SMOLLM_INSTRUCT), "--chat", "--temperature", 0]
    stdin = "My dog is called Biscuit.\n\nWhat is my dog called?\n"
    result = run_script("sample", *flags, "--max-new-tokens", 24, "--device", "cpu", stdin=stdin)
    first, second = uncached_lengths
    assert "Biscuit" in result.stdout.strip().splitlines()[-1] and second < first


def test_a_long_chat_drops_old_turns_but_not_the_system_prompt(
    run_script, trained_runs, monkeypatch
):
    prompts = []

    def print_samples(engine, prompt, *_):
        prompts.append(engine.tokenizer.decode(prompt))
        return "ok"

    monkeypatch.setattr(sample, "print_samples", print_samples)
    flags = ["--ckpt", trained_runs["llama"], "--chat", "--system", "S", "--max-new-tokens", 4]
    result = run_script("sample", *flags, stdin="1\n2\n3\n/exit\n4\n")
    assert prompts[-1] == "S\nInstruction: 2\nOutput: ok<|endoftext|>Instruction: 3\nOutput:"
    assert "2 oldest messages" in result.stderr


TOOLS = [
    {"type": "function", "function": {"name": "dim", "description": "调光 <&>", "default": None}}
]
CALL = make_tool_call("dim", {"level": 0.5, "room": "书房"})
QUESTION, REASONING = make_user_message("Is 91 prime?"), "7 times 13 is 91."
CHAT = [{"role": "system", "content": "Be brief."}, QUESTION, make_answer("No.")]
CHAT += [make_user_message(EDGE_CASE_TEXTS[1]), make_answer(EDGE_CASE_TEXTS[0])]
TOOL_CHAT = [QUESTION, make_answer("", tool_calls=[CALL]), {"role": "tool", "content": "done"}]
TOOL_CHAT += [make_answer("It is dim.")]
CALL_BLOCK = (
    '<tool_call>\n{"name": "dim", "arguments": {"level": 0.5, "room": "书房"}}\n</tool_call>'
)
TAGGED_TOOL_CHAT = [
    {"role": "system", "content": f"<tools>\n{json.dumps(TOOLS[0], ensure_ascii=False)}\n</tools>"},
    QUESTION,
    make_answer(CALL_BLOCK),
    make_user_message("<tool_response>\ndone\n</tool_response>"),
    make_answer("It is dim."),
]


def tokenize_record(template, record):
    """Return (tokens, loss mask) for each sequence of `record`, after loading it from a file."""
    records = load_records([write_records("a.jsonl", [record])], "utf-8", ColumnMapping())
    [example] = tokenize_records(records, template, 9999)
    return [(sequence.tokens.tolist(), sequence.loss_mask) for sequence in example.sequences]


def apply_template(reference, messages, **options):
    """Return the ids of transformers, without the newline after a conversation's last EOS."""
    ids = reference.apply_chat_template(messages, **options)["input_ids"]
    has_newline = ids[-2] == reference.eos_token_id and not options.get("add_generation_prompt")
    return ids[:-1] if has_newline else ids


@pytest.mark.parametrize("name", SPECIAL_TOKENS)
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["chat", "tools"])
def test_examples_equal_apply_chat_template(name, tools):
    tokenizer, reference = create_chat_tokenizers(name)
    template, messages = ChatTemplate(tokenizer), TOOL_CHAT if tools else CHAT
    sequences = tokenize_record(template, {"messages": messages, "tools": tools})
    if tools and name == "deepseek_r1_distill":  # its template cannot list tools
        messages, tools = TAGGED_TOOL_CHAT, None
    ends = [i + 1 for i, message in enumerate(messages) if message["role"] == "assistant"]
    # Qwen3 removes the think block from earlier answers, so each answer needs its own sequence.
    expected = [apply_template(reference, messages[:end], tools=tools) for end in ends]
    assert [tokens for tokens, _ in sequences] == (expected if name == "qwen3" else expected[-1:])

    trained = "".join(decode_trained_tokens(template, *sequence) for sequence in sequences)
    answers = [parse_response(text, has_tools=True) for text in trained.split(tokenizer.eos_token)]
    source = CHAT if messages is CHAT else TOOL_CHAT
    assert answers[:-1] == [message for message in source if message["role"] == "assistant"]
    assert "think>" not in trained


@pytest.mark.parametrize("name", SPECIAL_TOKENS)
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["chat", "tools"])
def test_prompts_equal_apply_chat_template_with_thinking(name, tools):
    tokenizer, reference = create_chat_tokenizers(name)
    messages = (TOOL_CHAT if tools else CHAT)[:-1]
    actual = ChatTemplate(tokenizer).encode_prompt(messages, tools or (), thinking=True)
    if tools and name == "deepseek_r1_distill":
        messages, tools = TAGGED_TOOL_CHAT[:-1], None
    assert actual == apply_template(reference, messages, tools=tools, add_generation_prompt=True)


@pytest.mark.parametrize("name", SPECIAL_TOKENS)
@pytest.mark.parametrize("is_inline", [False, True])
def test_reasoning_is_trained_in_exactly_one_block(name, is_inline):
    tokenizer, reference = create_chat_tokenizers(name)
    inline = make_answer(f"<think>\n{REASONING}\n</think>\n\nNo.")
    separate = make_answer("No.", reasoning_content=REASONING)
    template, record = ChatTemplate(tokenizer), [QUESTION, inline if is_inline else separate]
    [(tokens, loss_mask)] = tokenize_record(template, record)
    prompt = apply_template(reference, [QUESTION], add_generation_prompt=True)
    expected = apply_template(reference, [QUESTION, separate if name == "qwen3" else inline])
    if name == "deepseek_r1_distill":  # its template removes reasoning, but prompts for it
        answer = inline["content"].removeprefix("<think>\n") + tokenizer.eos_token
        expected = prompt + reference.encode(answer, add_special_tokens=False)
    assert tokens == expected and loss_mask.index(1) == len(prompt)
    assert tokenizer.decode(tokens).count("<think>") == 1
    trained = decode_trained_tokens(template, tokens[:-1], loss_mask[:-1])
    assert parse_response(trained, thinking=True) == separate


THINKING_TEMPLATE = (  # its prompt has an empty think block unless `open_thinking` is set
    "{% for m in messages %}{{ m.role + ':' }}{% if m.role == 'assistant' %}"
    "{{ '<think>\\n' + (m.reasoning_content or '') + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ m.content + eos_token }}{% endfor %}{% if add_generation_prompt %}"
    "{{ 'assistant:<think>\\n' + ('' if open_thinking else '\\n</think>\\n\\n') }}{% endif %}"
)


def test_a_template_with_its_own_thinking_variable_trains_one_think_block():
    tokenizer, reference = create_chat_tokenizers("qwen3")
    tokenizer.config["chat_template"] = reference.chat_template = THINKING_TEMPLATE
    record = json.loads((ROOT / "tests/cases/reasoning_conversation.jsonl").read_bytes())
    template, messages = ChatTemplate(tokenizer), record["conversations"]
    [(tokens, _)] = tokenize_record(template, record)
    assert tokens == apply_template(reference, messages) and template.has_opened_think_block
    for thinking in False, True:
        options = {"add_generation_prompt": True, "open_thinking": thinking}
        expected = apply_template(reference, messages[:1], **options)
        assert template.encode_prompt(messages[:1], thinking=thinking) == expected


def test_qwen3_keeps_the_reasoning_of_a_tool_call():
    tokenizer, reference = create_chat_tokenizers("qwen3")
    messages = [
        m | {"reasoning_content": "So."} if m["role"] == "assistant" else m for m in TOOL_CHAT
    ]
    [(tokens, _)] = tokenize_record(ChatTemplate(tokenizer), {"messages": messages, "tools": TOOLS})
    assert tokens == apply_template(reference, messages, tools=TOOLS)


def test_qwen3_thinking_is_disabled_by_default():
    tokenizer, reference = create_chat_tokenizers("qwen3")
    for config in GenerationConfig(), GenerationConfig(thinking=True):
        options = {"add_generation_prompt": True, "enable_thinking": config.thinking}
        expected = apply_template(reference, [QUESTION], **options)
        assert PromptEncoder(tokenizer, 999).encode([QUESTION], config) == expected
        assert tokenizer.decode(expected).endswith("</think>\n\n") != config.thinking
    assert not GenerationConfig().thinking
    assert parse_response("<think>\n\n</think>\n\nNo.") == make_answer("No.")


def test_text_that_llama_3_omits_beside_a_tool_call_is_reported(caplog):
    template = ChatTemplate(create_chat_tokenizers("llama3_2")[0])
    tokenize_record(template, [QUESTION, make_answer("Dimming it.", tool_calls=[CALL])])
    assert "1 of 1 examples have text beside a tool call" in caplog.text


def test_a_template_renders_the_given_date():
    template = ChatTemplate(create_chat_tokenizers("llama3_2")[0], date(2020, 2, 3))
    assert "Today Date: 03 Feb 2020" in template.render([QUESTION])


@pytest.mark.parametrize(
    "source", [None, "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"]
)
def test_a_normalized_eos_token_is_trained_as_one_token(source):
    spec = json.loads(train_reference_tokenizer("llama2", make_text(20)).to_str())
    spec["added_tokens"] = [token | {"normalized": True} for token in spec["added_tokens"]]
    tokenizer = Tokenizer(spec, {"eos_token": "</s>", "chat_template": source})
    for text in "The cat", "The </s> cat </s>":
        _, answer = ChatTemplate(tokenizer).encode_turn([QUESTION, make_answer(text)])
        assert answer.index(tokenizer.eos_token_id) == len(answer) - 1
        assert tokenizer.decode(answer[:-1]).strip() == text


def test_special_tokens_in_tools_and_calls_stay_text():
    template = ChatTemplate(create_chat_tokenizers("qwen2_5")[0])

    def count_eos_tokens(text):
        call = make_answer(
            "", tool_calls=[make_tool_call("f", {text: text})], reasoning_content=text
        )
        messages = [QUESTION, call, {"role": "tool", "content": text}]
        ids = template.encode_prompt(messages, [{"name": text}])
        assert template.tokenizer.decode(ids).count(text) >= 5
        return ids.count(template.tokenizer.eos_token_id)

    assert count_eos_tokens("<|im_end|>") == count_eos_tokens("plain")
