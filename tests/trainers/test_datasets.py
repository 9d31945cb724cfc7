"""Rows with reasoning and tools, from a file to what each trainer and reward gets."""

import json
from datetime import date

import pytest
import torch
from tokenizers import processors
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig

import rlhf
from rlhf.cli import main
from rlhf.data.rows import PromptRow
from rlhf.models.chat import Renderer
from rlhf.recipe.run_date import run_date
from rlhf.rollouts.collector import run_episodes
from rlhf.rollouts.episode import TokenizedPrompt
from rlhf.rollouts.sampler import Generation, StopCriteria
from tests import tiny
from tests.models.test_chat_template import FOLDER, QUESTION, RESULT, call, renderer_for, tools, turn

DATED = "{{ strftime_now('%d %b %Y') }}" + tiny.TEMPLATE


@pytest.fixture(scope="module")
def tool_model(tmp_path_factory):
    template = (FOLDER / "qwen3.jinja").read_text()
    return tiny.save_model(tmp_path_factory.mktemp("tools"), "llama", template, max_position_embeddings=2048)


def test_sft_trains_on_a_call_and_on_the_answer_with_the_tools_in_context(tool_model, tmp_path, capsys):
    sent = call(content=None, reasoning_content="Ask.")
    sent["tool_calls"][0]["function"]["arguments"] = '{"city": "Bergen"}'
    rows = [tools() | {"messages": [QUESTION, sent, RESULT, turn("assistant", "<think>Lots.</think>Wet.")]}]
    assert main(["data", tiny.write_rows(tmp_path / "a.jsonl", rows), "--sft", "--model", tool_model]) == 0
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert all("Gives the rainfall." in line["context"] for line in lines)
    assert sorted(line["target"] for line in lines) == [
        '<think>\nAsk.\n</think>\n\n<tool_call>\n{"name": "rainfall", "arguments": {"city": "Bergen"}}\n'
        "</tool_call><|im_end|>\n",
        "<think>\nLots.\n</think>\n\nWet.<|im_end|>\n",
    ]


@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_a_pair_of_calls_is_seen_with_its_tools(tool_model, tmp_path, task):
    rows = [tools() | {"prompt": [QUESTION], "chosen": [call("Bergen")], "rejected": [call("Berlin")]}]
    data = {"train": tiny.write_rows(tmp_path / "pairs.jsonl", rows), "max_tokens": 2048}
    dataset = rlhf.trainer({"task": task}, model=tool_model, data=data, output=tmp_path / "run").dataset
    found, template = dataset.encode(dataset.train[0]), dataset.renderer.tokenizer.apply_chat_template
    expected = [template([QUESTION, call(city)], **tools())["input_ids"] for city in ("Bergen", "Berlin")]
    assert (found.texts if task == "dpo" else found) == expected


def test_a_few_refused_rows_are_counted_and_many_are_an_error(chat_model, tmp_path, capsys):
    def status(plain_rows, *flags):
        rows = [{"prompt": f"Q{n}", "completion": "<end>"} for n in range(plain_rows)]
        file = tiny.write_rows(tmp_path / "a.jsonl", [*rows, {"messages": [QUESTION, call()]}])
        return main(["data", file, "--sft", "--model", chat_model, *flags]), capsys.readouterr().err

    problem = "rows that hold a tool call, which the chat template leaves out"
    code, said = status(2)
    assert code == 2 and problem in said and "a.jsonl" in said
    for code, said in (status(2, "--chat.max_refused=1"), status(30)):
        assert code == 0 and "Left out 1 of" in said and problem in said
        assert "hold the text of a control token" in said


def test_an_episode_stops_at_a_turns_end_in_ordinary_text_and_has_its_answer():
    class Scripted:
        def generate(self, requests, hidden_states):
            return [Generation(ids, [0.0] * len(ids), "stop", 0) for ids in written]

    renderer = renderer_for("laguna_v4")
    written = [renderer.tokenizer.encode(text)[1:] for text in ("7?</think>8</assistant>", "7?</assistant>")]
    prompt = TokenizedPrompt(PromptRow("Q", "here"), renderer.prompt("Q", 999).ids[0])
    stops = StopCriteria(renderer, [tiny.EOS])
    assert stops.string_end(prompt.ids, written[0] + [9, 9]) == len(written[0])
    episodes = run_episodes(Scripted(), stops, {0: prompt, 1: prompt}, 99, [0])
    assert [(episode.text, episode.answer) for episode in episodes] == [("7?</think>8", "8"), ("7?", None)]


def test_a_reward_model_trains_on_answers_and_scores_them(reward_recipe, tmp_path, capsys):
    rows = [
        {"prompt": "Q", "chosen": "<think>a</think>Yes", "rejected": f"<think>b</think>{text}"}
        for text in ("No", "Yes")
    ]
    data = {"train": tiny.write_rows(tmp_path / "a.jsonl", rows)}
    dataset = (trainer := rlhf.trainer(reward_recipe | {"data": data})).dataset
    assert "Left out 1 of 2 training rows that differ only in their reasoning" in capsys.readouterr().err
    assert dataset.renderer.decode(dataset.encode(dataset.train[0])[0]).endswith("assistant\nYes<end>")
    trainer.save(tmp_path / "saved")
    texts = ["Yes", "<think>a</think>\nYes", "", "<think>Yes"]
    scores = rlhf.RewardModel.load(tmp_path / "saved").score(["Q"] * 4, texts)
    assert scores[0] == scores[1] != scores[2] == scores[3]


def test_a_saved_reward_model_keeps_its_date(reward_recipe, tmp_path):
    rlhf.trainer(reward_recipe, {"chat.template": DATED, "chat.date": "2021-03-04"}).save(tmp_path / "named")
    rlhf.trainer(reward_recipe, {"chat.template": DATED}).save(tmp_path / "today")
    with run_date(date(2040, 1, 1)):
        renderers = [rlhf.RewardModel.load(tmp_path / name).renderer for name in ("named", "today")]
    days = [renderer.decode(renderer.completions("Q", ["A"], 99).ids[0])[:11] for renderer in renderers]
    assert days == ["04 Mar 2021", date.today().strftime("%d %b %Y")]


def test_a_run_goes_on_with_the_date_of_its_first_day(policy_recipe):
    seen = []
    policy_recipe |= {"chat": {"template": DATED + "<think>"}, "batch_size": 2}
    marker = rlhf.train(policy_recipe, steps=1).path / "run.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"date": "2020-02-03"}))
    with pytest.MonkeyPatch.context() as patch:
        answer = Renderer.answer

        def watched(self, prompt_ids, text):
            seen.append((self.decode(prompt_ids)[:11], answer(self, prompt_ids, text)))
            return seen[-1][1]

        patch.setattr(Renderer, "answer", watched)
        rlhf.train(policy_recipe, steps=2)
    assert set(seen) == {("03 Feb 2020", None)}


def save_bert(folder, **settings):
    tokenizer = tiny.make_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<bos> $A <end>", "<bos> $A <end> $B:1 <end>:1", [("<bos>", tiny.BOS), ("<end>", tiny.END)]
    )
    tokenizer.init_kwargs["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"]
    tokenizer.save_pretrained(folder)
    sizes = tiny.FAMILIES["roberta"] | {"vocab_size": tiny.VOCABULARY, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = BertConfig(**{"num_labels": 1, "pad_token_id": tiny.EOS} | sizes | settings)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    return str(folder)


def plain_logits(folder, *texts):
    batch = AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
    assert batch["token_type_ids"].any() == (len(texts) == 2)
    return AutoModelForSequenceClassification.from_pretrained(folder)(**batch).logits[0].detach()


def test_an_encoder_gets_a_text_pair_with_its_token_types(reward_recipe, tmp_path):
    start = save_bert(tmp_path / "bert")
    run, rows = (
        rlhf.train(reward_recipe, model=start),
        [("Q24", "168!"), ("A longer one", "no"), ("", "alone")],
    )
    for folder in (start, run.model):
        expected = [float(plain_logits(folder, *filter(None, row))) for row in rows]
        assert rlhf.RewardModel.load(folder).score(*zip(*rows, strict=True)) == pytest.approx(
            expected, abs=1e-4
        )
    held_out = [
        float(plain_logits(run.model, f"Q{n}", f"{n * 7}{mark}")) for n in range(24, 34) for mark in "!?"
    ]
    assert rlhf.RewardModel.load(run.model).offset == pytest.approx(sum(held_out) / 20, abs=1e-4)


def test_a_classifier_of_single_texts_and_an_encoder_trained_on_joined_ones_get_one_text(tmp_path):
    sentiment = save_bert(tmp_path / "sentiment", num_labels=2)
    logits = plain_logits(sentiment, "It was good")
    score = rlhf.RewardModel.load(sentiment, label=1).score(["It was"], [" good"])
    assert score == pytest.approx([float(logits[1] - logits[0])], abs=1e-4)
    joined = save_bert(
        tmp_path / "joined", rlhf={"offset": 0, "temperature": 1, "chat": {"system": None, "kwargs": {}}}
    )
    expected = float(plain_logits(joined, "It was good"))
    assert rlhf.RewardModel.load(joined).score(["It was"], [" good"]) == pytest.approx([expected], abs=1e-4)
