"""Reports hold the logged numbers, keep text as text, and lay out well in a real browser."""

import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import rlhf
from rlhf.cli import main
from rlhf.experiments.curves import Curve, Log
from rlhf.models.chat import Renderer
from rlhf.recipe.schema import ChatSettings
from rlhf.reports.charts import BOTTOM, LEFT, RIGHT, TOP, Chart, Series
from rlhf.reports.comparison import mean_curve
from rlhf.reports.metrics import DIAGNOSTICS
from rlhf.reports.tables import as_text, shortened
from tests import tiny

MARKUP = '</div><script>document.title="x"</script><img src=x> ' + "wide" * 30
BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
# The report's own policy forbids scripts, so a page around it does the measuring.
FRAME = """<iframe src="{page}" width="{width}" height="800" onload="
  const page = this.contentDocument, shaded = page.querySelector('.text span');
  document.body.textContent = 'found ' + [
    page.documentElement.scrollWidth - page.documentElement.clientWidth,
    page.querySelector('polyline').getBoundingClientRect().width,
    page.querySelectorAll('script, img').length,
    +getComputedStyle(shaded).backgroundColor.startsWith('rgba(0, 114') +
    +getComputedStyle(shaded).backgroundColor.startsWith('rgba(213, 94')].join(' ')"></iframe>"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def recipe(policy_recipe, tmp_path):
    rows = tiny.write_rows(tmp_path / "markup.jsonl", [{"prompt": MARKUP}, {"prompt": MARKUP + "r"}])
    judge = {"function": tiny.vowel_share, "name": "<b>"}
    return policy_recipe | {"data": {"train": rows}, "evaluation": {"judge": judge}, "steps": 4}


@pytest.fixture
def pages(recipe):
    variants = {"<img src=x>": {"algorithm.name": "ppo-penalty"}, "same": {}}
    folder = rlhf.compare(recipe, variants=variants, seeds=2, variance_rollouts=2, best_of=2)
    return folder.report, folder.path / folder.result["runs"][0]["folder"] / "report.html"


def test_text_stays_text_nothing_is_fetched_and_training_rows_are_called_so(pages):
    for page in map(Page, pages):
        assert MARKUP in page.text and "training rows" in page.text
        assert not re.search("(?<!no rows were )held.out", page.text, re.IGNORECASE)
        assert not page.tags & {"script", "img", "link", "b"} and not page.attributes & {"src", "href"}
        for title in (
            "against KL",
            "of the KL penalty",
            "of the trust region",
            "Entropy",
            "Critic's loss",
            "Explained variance",
        ):
            assert title in page.text


@pytest.mark.skipif(BROWSER is None, reason="it needs Chromium or Chrome")
def test_in_a_browser_nothing_overflows_at_phone_or_desktop_width(pages, tmp_path):
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    options += ["--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'browser'}", "--dump-dom"]
    for page, width in zip(pages * 2, (360, 360, 1280, 1280), strict=True):
        (frame := tmp_path / "frame.html").write_text(FRAME.format(page=page.as_uri(), width=width))
        dump = subprocess.run(
            [BROWSER, *options, frame.as_uri()], capture_output=True, text=True, timeout=120
        )
        overflow, line, foreign, shaded = map(float, re.search(r"found ([\d. ]+)", dump.stdout)[1].split())
        assert (overflow, foreign, shaded) == (0, 0, 1) and line > 100


def test_shaded_tokens_are_the_completion_and_add_up_to_its_kl(recipe):
    run = rlhf.train(recipe)
    shaded = [sample for sample in run.lines("samples.jsonl") if "tokens" in sample]
    assert {"token_advantages" in sample for sample in shaded} == {True, False}
    for sample in shaded:
        assert len(sample["tokens"]) == sample["length"]
        assert sum(sample["token_kl"]) == pytest.approx(sample["reference_kl"], abs=0.004)


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="<\ufffd"), max_size=12))
def test_a_character_of_several_tokens_is_shown_whole(text):
    renderer = Renderer(tiny.make_tokenizer(), ChatSettings())
    ids = renderer.tokenizer.encode(text, add_special_tokens=False)
    assert "".join(renderer.pieces([tiny.BOS], ids)) == text


@example([1e-4, 0.1, 3.0])
@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=20))
def test_a_chart_keeps_any_values_in_its_frame_and_in_order(values):
    series = Series("any", Curve(np.arange(len(values)), np.sort(values)))
    chart = Chart("", "", [series], may_be_log=len(values) % 2)
    x, y = np.array(chart.points(series)).T
    assert LEFT <= x.min() <= x.max() <= RIGHT and TOP <= y.min() <= y.max() <= BOTTOM
    assert (np.diff(y) <= 0).all() and 1 <= len(chart.y.ticks()) <= 7


def test_curves_are_joined_where_all_seeds_have_them():
    curves = [Curve(np.array([0, 10]), np.array([0, 10])), Curve(np.array([2, 20]), np.array([4, 22]))]
    mean, band = mean_curve(curves)
    assert (mean.x[0], mean.x[-1]) == (2, 10) and mean.y == pytest.approx(mean.x + 1)
    assert band == pytest.approx(12.706, abs=1e-3)
    assert (curves[0].first_at(2.5), curves[0].first_at(11)) == (2.5, None)


def test_the_command_groups_seeds_and_replaces_only_reports(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, seed, lr in [("a0", 0, 1e-3), ("a1", 1, 1e-3), ("b0", 0, 0)]:
        rlhf.train(
            "cartpole-ppo-clip", {"optimizer.lr": lr}, steps=2000, eval_episodes=2, seed=seed, output=name
        )
    assert main(["report", "a0", "a1", "b0"]) == main(["report", "a0", "a1", "b0"]) == 0
    text = Page(tmp_path / "report.html").text
    assert "optimizer.lr=0.001" in text and re.search(r"a0\s*2", text) and "a1" not in text

    (tmp_path / "mine.html").write_text("mine")
    assert main(["report", "a0", "--output=mine.html"]) == main(["report", "nowhere"]) == 2
    assert (tmp_path / "mine.html").read_text() == "mine" and "not a run's folder" in capsys.readouterr().err

    (tmp_path / "a0" / "summary.json").unlink()
    with (tmp_path / "a0" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9')
    assert "has not finished" in Page(rlhf.report("a0")).text


def test_every_charted_key_is_one_that_some_run_logs(recipe):
    sac = {"algorithm.random_steps": 240, "steps": 250}
    trainers = [rlhf.trainer(recipe, {"algorithm.name": name}) for name in ("ppo-clip", "ppo-penalty")]
    logged = {key for trainer in [*trainers, rlhf.trainer("pendulum-sac", sac)] for key in trainer.step()}
    assert set(DIAGNOSTICS) - logged == {"no_answer"}  # Only a step with reasoning has it.


def test_a_reward_run_counts_the_pairs_that_its_batches_held(reward_recipe, tmp_path):
    rows = [{"prompt": f"Q{n // 3}", "chosen": f"{n}!", "rejected": f"{n}?"} for n in range(12)]
    data = {"train": tiny.write_rows(tmp_path / "threes.jsonl", rows)}
    log = Log(rlhf.train(reward_recipe | {"data": data}, steps=3, batch_size=4))
    assert log.curve("accuracy").x.tolist() == [3, 6, 9] and log.spent()["samples"] == 9


def test_damaged_lines_cost_a_report_only_those_lines(recipe):
    run = rlhf.train(recipe)
    for name in ("metrics.jsonl", "samples.jsonl", "evaluations.jsonl"):
        first, second, *rest = (run.path / name).read_bytes().splitlines()
        damaged = [second[:40], b"\xff\0", b"[1]", b"{}", b'{"step": "x", "tokens": [1]}']
        damaged.append(b'{"step": 2, "reward": [], "seconds": "x", "split": "eval", "tokens": [null]}')
        (run.path / name).write_bytes(b"\n".join([first, *damaged, *rest, second[:9]]))
    assert MARKUP in Page(rlhf.report(run.path)).text
    assert Log(run).curve("reward").x.tolist() == [6, 18, 24]


def test_reasoning_and_tool_calls_are_shown_as_text():
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": "é"}}}
    dialogue = [
        {"role": "user", "content": "Sum?"},
        {"role": "assistant", "content": None, "reasoning_content": "Use the tool.", "tool_calls": [call]},
        {"role": "tool", "content": "3"},
    ]
    assert as_text(dialogue) == (
        'user: Sum?\n\nassistant: [reasoning] Use the tool.\n[tool call] add({"a": "é"})\n\ntool: 3'
    )
    assert shortened("<think>" + "x" * 99 + "</think>42", 20) == "<think>xxx … </think>42"
