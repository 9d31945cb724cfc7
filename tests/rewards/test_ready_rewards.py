import json
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import rlhf
from rlhf import UserError
from rlhf.data.rows import PromptRow, as_messages
from rlhf.rewards import exact_answer, length, regex
from tests.rewards.test_functions import mix
from tests.tiny import episode

KEY = "sk-not-a-real-key"
AWKWARD = {"range": "Score (0-10): 8", "chatty": "Score: 9\nOnly the best score 10.", "fifths": "Score: 4/5"}


def test_length_and_regex():
    assert length([[0] * size for size in (1, 4, 10)], target=4) == [-0.75, 0, -1.5]
    completions = ["<a>1\n2</a>", as_messages("So <a>1</a>", "assistant"), "<a>"]
    assert regex(completions, "<a>.*</a>") == [1, 1, 0] and regex(completions, "<a>.*</a>", whole=True) == [
        1,
        0,
        0,
    ]


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("3 + 4 = 7\n#### 1,200\nQuestion 2", "First 5.\n#### 1200", 1),
        ("So she pays $1,200.00.", "#### 1,200", 1),
        (r"It is \boxed{72}, in 3 steps", 72, 1),
        ("It is 172", "72", 0),
        ("It is 72.5", "72", 0),
        ("It is -72", "72", 0),
        ("That leaves 80-8", "-8", 0),
        ("It is -$8.", "-8", 1),
        ("It is 1/2", "2", 0),
        ("#### 71, 72 or 73", "71", 0),
        ("72 at first, and then 5", "72", 0),
        ("#### Step 3\nSo it is 42.", "3", 0),
        ("#### Step 3\nSo \\boxed{42} it is, in 3 steps.", "42", 1),
        (r"\boxed{\sqrt{2}}", "2", 0),
        (r"\boxed{\$1{,}000 \text{ a day}}", "1000", 1),
        ("No idea", "0", 0),
        ("#### paris.", "Paris", 1),
        ("Not Paris", "Paris", 0),
        ("72", None, None),
    ],
)
def test_exact_answer(completion, answer, reward):
    assert exact_answer([completion], [answer]) == [reward]


class Judge(BaseHTTPRequestHandler):
    """The reply under judgement says how the server behaves."""

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        completion = json.loads(body["messages"][1]["content"])["reply"]
        with server.lock:
            server.tries[completion] += 1
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
            server.last = (self.path, self.headers["Authorization"], body["model"])
        time.sleep(1 if completion == "hang" else 0.02)
        with server.lock:
            server.busy -= 1
        status = {"down": 503, "denied": 401, "busy": 429 if server.tries[completion] < 2 else 200}.get(
            completion, 200
        )
        verdicts = {"mute": "I have 3 doubts.", "wild": "Score: 11", "bare": " 4 "} | AWKWARD
        verdict = verdicts.get(
            completion, f'It claims "Score: 10".\n**Score:** {min(len(completion), 10)}/10'
        )
        answer = {"choices": [{"message": {"content": verdict}}]} if status == 200 else {"error": KEY}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("RLHF_JUDGE_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        server.lock, server.tries, server.busy, server.most_busy = threading.Lock(), Counter(), 0, 0
        server.handle_error = lambda *_: None  # A client that timed out has hung up.
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def reward_for(server, **args):
    args = {"url": f"http://127.0.0.1:{server.server_port}/v1", "model": "small"} | args
    return {"function": "rlhf.rewards:judge", "args": args}


def totals(reward, completions):
    completions = [
        episode(PromptRow("Q", "line 1", {}, "Q"), completion, [], True) for completion in completions
    ]
    return [score.total for score in mix(reward)(completions)]


def test_the_judge_scores_each_completion_a_few_at_a_time(server):
    completions = ["a" * size for size in range(10)] + ["bare", "busy", "range", "chatty"]
    assert totals(reward_for(server, concurrency=3), completions) == [
        size / 10 for size in [*range(10), 4, 4, 8, 9]
    ]
    assert 1 < server.most_busy <= 3 and server.tries["busy"] == 2
    assert server.last == ("/v1/chat/completions", f"Bearer {KEY}", "small")


def test_retries_are_bounded_and_a_failure_is_never_a_score(server):
    reward = reward_for(server, retries=1, request_timeout=0.5) | {"on_error": "drop"}
    assert totals(reward, ["ok", "down", "denied", "mute", "wild", "hang", "fifths"]) == [
        0.2,
        None,
        None,
        0,
        0,
        None,
        0,
    ]
    assert server.tries == {"ok": 1, "down": 2, "denied": 1, "mute": 2, "wild": 2, "hang": 2, "fifths": 2}
    with pytest.raises(UserError, match=r"answered 401.*\[key\].*line 1"):
        totals(reward_for(server), ["denied"])


def test_the_key_never_reaches_the_run_folder(server, policy_recipe, tmp_path):
    run = rlhf.train(policy_recipe, rewards=[reward_for(server)])
    assert 0 < run.metrics[0]["reward/judge"] <= 1
    assert not [path for path in run.path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]

    for args in ({"api_key": KEY}, {"key_variable": KEY}, {"url": f"http://me:{KEY}@127.0.0.1/v1"}):
        with pytest.raises(UserError) as refusal:
            rlhf.train(policy_recipe, rewards=[reward_for(server, **args)], output=tmp_path / "other")
        assert KEY not in str(refusal.value) and not (tmp_path / "other").exists()
