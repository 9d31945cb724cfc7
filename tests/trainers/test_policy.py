"""The policy trainer on tiny models, against plain `transformers`."""

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import rlhf
from rlhf.core.policy import Needs
from tests import tiny
from tests.tiny import EOS, plain_log_prob, plain_log_softmax


@pytest.fixture
def stopping_model(tmp_path):
    """It writes EOS, which is also its pad token, about one time in five."""
    model = tiny.make_model("phi")
    model.lm_head.bias.data[EOS] = 4.5
    model.save_pretrained(tmp_path / "stopping")
    tiny.make_tokenizer().save_pretrained(tmp_path / "stopping")
    return str(tmp_path / "stopping")


def collect(trainer, copies=3):
    return trainer.collector.collect(list(trainer.prompts.train) * copies, [0])


def rows_of(rollout):
    return list(zip(rollout.data.prompts, rollout.data.completions, strict=True))


def test_before_any_update_old_new_and_reference_agree_with_the_plain_model(policy_recipe):
    plain = AutoModelForCausalLM.from_pretrained(policy_recipe["model"])
    assert plain.config.resid_pdrop > 0  # So that dropout, left on, would show.
    trainer = rlhf.trainer(policy_recipe, {"generation.temperature": 0.6})
    rollout, _ = collect(trainer)
    expected = torch.cat([plain_log_prob(plain, *row, temperature=0.6) for row in rows_of(rollout)])
    new = trainer.learner.policy(rollout, Needs()).log_prob
    for found in (rollout.sampler_log_prob, rollout.log_prob, rollout.reference_log_prob, new):
        assert_close(found[rollout.action_mask], expected, atol=3e-5, rtol=0)
    assert abs(trainer.step()["reference_kl"]) < 1e-4


def test_the_reference_stays_the_policy_of_step_0(policy_recipe):
    trainer = rlhf.trainer(policy_recipe, {"optimizer.lr": 1e-2})
    trainer.step()
    rollout, _ = collect(trainer)
    plain = AutoModelForCausalLM.from_pretrained(policy_recipe["model"])
    expected = torch.cat([plain_log_prob(plain, *row) for row in rows_of(rollout)])
    assert_close(rollout.reference_log_prob[rollout.action_mask], expected, atol=3e-5, rtol=0)
    assert (rollout.sampler_log_prob[rollout.action_mask] - expected).abs().mean() > 0.1


def test_without_a_kl_penalty_no_reference_is_loaded(policy_recipe):
    trainer = rlhf.trainer(policy_recipe, {"reference_kl.coefficient": 0})
    assert trainer.collector.reference is None and trainer.step()["reference_kl"] is None


@pytest.mark.parametrize("name", ["reinforce", "rloo", "grpo"])
def test_an_estimator_without_a_critic_builds_none(policy_recipe, name):
    trainer = rlhf.trainer(policy_recipe, {"algorithm.name": name}, critic="separate", batch_size=8)
    assert trainer.learner.policy.critic is None and "value_loss" not in trainer.step()


def test_only_grpo_puts_the_kl_penalty_in_the_loss(policy_recipe):
    def loss_parts(name):
        trainer = rlhf.trainer(
            policy_recipe, {"algorithm.name": name, "reference_kl.coefficient": 2}, batch_size=8
        )
        rollout, _ = collect(trainer, copies=2)
        rollout.rewards.zero_()
        rollout.reference_log_prob = rollout.log_prob - 0.25
        metrics = trainer.learner.update(rollout, np.random.default_rng(0))
        return metrics["loss"] - metrics["policy_loss"]

    assert (loss_parts("grpo"), loss_parts("rloo")) == pytest.approx((2 * 0.25, 0), abs=1e-4)


@pytest.mark.parametrize(
    ("rule", "reward", "weight"), [("score", 2, 1), ("penalise", 1.5, 1), ("mask", 2, 0)]
)
def test_the_score_lands_on_the_last_action_by_the_rule_for_cut_off_completions(
    policy_recipe, stopping_model, rule, reward, weight
):
    changes = {"generation.truncated": rule, "generation.truncation_penalty": 0.5}
    rewards = [{"function": lambda completions: [2] * len(completions)}]
    rollout, scored = collect(rlhf.trainer(policy_recipe, changes, model=stopping_model, rewards=rewards))
    assert {completion.finished for completion in scored} == {True, False}
    for row, completion in enumerate(scored):
        length, finished = len(completion.completion_ids), completion.finished
        assert finished == (completion.completion_ids[-1] == EOS) and (finished or length == 6)
        assert rollout.action_mask[row].tolist() == [True] * length + [False] * (6 - length)
        assert rollout.rewards[row].tolist() == [0] * (length - 1) + [2 if finished else reward] + [0] * (
            6 - length
        )
        assert rollout.weights[row] == (1 if finished else weight)
    assert not rollout.bootstrap.any()


def test_eos_is_a_trained_action_when_it_is_also_the_pad_token(policy_recipe, stopping_model):
    rewards = [{"function": lambda completion_ids: [ids == [EOS] for ids in completion_ids]}]
    trainer = rlhf.trainer(
        policy_recipe, {"optimizer.lr": 3e-3}, model=stopping_model, rewards=rewards, steps=30, batch_size=32
    )
    lengths = [trainer.step()["length"] for _ in range(30)]
    assert lengths[0] > 2.5 and lengths[-1] < 1.3


def test_the_sampled_ids_are_the_trained_ids(policy_recipe):
    trainer = rlhf.trainer(policy_recipe)
    rollout, scored = collect(trainer)
    assert rollout.data.completions == [completion.completion_ids for completion in scored]
    # Random bytes are seldom UTF-8, so these would not survive a trip through text.
    again = [trainer.tokenizer.encode(completion.text, add_special_tokens=False) for completion in scored]
    assert again != rollout.data.completions


def test_groups_go_by_prompt_id(policy_recipe):
    trainer = rlhf.trainer(policy_recipe, {"algorithm.group_size": 3})
    rollout, _ = collect(trainer, copies=2)
    assert rollout.prompt_ids.tolist() == [0, 1, 2, 3, 4] * 2
    trainer.step()
    first, second = trainer.samples[0]["prompt"], trainer.samples[3]["prompt"]
    assert first != second and [sample["prompt"] for sample in trainer.samples] == [first] * 3 + [second] * 3


@pytest.mark.parametrize("critic", ["shared", "separate"])
@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_a_value_has_not_seen_the_action_taken_in_its_state(policy_recipe, tmp_path, critic, family):
    model = tiny.save_model(tmp_path / "model", family)
    trainer = rlhf.trainer(policy_recipe, model=model, critic=critic)
    head = trainer.learner.policy.critic.weight.data.normal_()[0]
    rollout, _ = collect(trainer, copies=1)
    backbone = AutoModelForCausalLM.from_pretrained(model).base_model
    states = [
        prompt + completion[:t] for prompt, completion in rows_of(rollout) for t in range(len(completion))
    ]
    expected = torch.stack([backbone(torch.tensor([ids])).last_hidden_state[0, -1] @ head for ids in states])
    for values in (rollout.values, trainer.learner.policy(rollout, Needs(value=True)).value):
        assert_close(values[rollout.action_mask], expected, atol=1e-4, rtol=0)


def test_a_separate_critic_can_start_from_the_reward_model(policy_recipe, chat_model, chat_reward_model):
    rewards = [{"model": chat_reward_model, "weight": 2}]
    trainer = rlhf.trainer(
        policy_recipe, model=chat_model, rewards=rewards, critic="separate", critic_init="reward"
    )
    rollout, _ = collect(trainer, copies=1)
    plain = AutoModelForSequenceClassification.from_pretrained(chat_reward_model)
    expected = torch.cat([2 * plain(torch.tensor([prompt])).logits[0] for prompt in rollout.data.prompts])
    assert_close(rollout.values[:, 0], expected, atol=1e-4, rtol=0)

    trainer.step()  # The critic learns, and the reward must not.
    (part,) = trainer.collector.reward.parts.values()
    assert_close(part.source.members[0].scorer.model.state_dict(), plain.state_dict())


def test_a_critic_cannot_start_from_an_encoder(policy_recipe, encoder_model):
    with pytest.raises(rlhf.UserError, match="needs a decoder with the policy's tokenizer"):
        rlhf.trainer(
            policy_recipe, rewards=[{"model": encoder_model}], critic="separate", critic_init="reward"
        )


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_d_is_the_exact_kl_over_the_vocabulary_even_when_the_head_has_moved(policy_recipe, tmp_path, family):
    model = tiny.save_model(tmp_path / "model", family)
    trainer = rlhf.trainer(
        policy_recipe, {"algorithm.name": "ppo-penalty", "generation.temperature": 0.8}, model=model
    )
    rollout, _ = collect(trainer)
    metrics = trainer.learner.update(rollout, np.random.default_rng(0))
    trainer.save(tmp_path / "updated")
    new, old = (
        Categorical(logits=torch.cat([plain_log_softmax(plain, *row, 0.8) for row in rows_of(rollout)]))
        for plain in map(AutoModelForCausalLM.from_pretrained, (tmp_path / "updated", model))
    )
    assert metrics["trust_region_kl"] == pytest.approx(kl_divergence(new, old).mean().item(), rel=1e-3)


@pytest.mark.parametrize("name", ["ppo-clip", "ppo-penalty", "reinforce", "grpo"])
def test_the_token_budget_does_not_change_the_result(policy_recipe, stopping_model, name):
    results = []
    for budget in (1, 16, 4096):
        trainer = rlhf.trainer(
            policy_recipe, {"algorithm.name": name}, model=stopping_model, token_budget=budget, batch_size=8
        )
        norms = [trainer.step()["grad_norm"] for _ in range(2)]
        results.append((norms, trainer.model.state_dict()))
    for result in results[1:]:
        assert_close(result, results[0], atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"algorithm.name": "ppo-penalty", "algorithm.trust_region.target": 0.05},
        {"critic": "separate", "algorithm.value_clip": 0.2},
        {"algorithm.name": "grpo", "optimizer.schedule": "constant", "precision": "bf16"},
        {"algorithm": {"name": "reinforce", "baseline": "learned"}, "optimizer.schedule": "constant"},
        {"precision": "bf16", "algorithm.minibatches": 2},
    ],
)
def test_training_raises_the_reward(policy_recipe, changes):
    trainer = rlhf.trainer(
        policy_recipe,
        changes | {"optimizer.lr": 5e-3, "rewards.0.function": tiny.vowel_share},
        steps=30,
        batch_size=32,
    )
    rewards = [trainer.step()["reward"] for _ in range(30)]
    assert rewards[0] < 0.4 and rewards[-1] > 2  # Chance gives 0.12, and the most is 3.


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_batch_of_one_with_a_constant_reward_stays_finite(policy_recipe, precision):
    changes = {"generation.max_new_tokens": 1, "rewards": [{"function": lambda: [1.0]}]}
    trainer = rlhf.trainer(policy_recipe, changes, batch_size=1, precision=precision)
    metrics = trainer.step()
    assert (metrics["policy_loss"], metrics["value_loss"], metrics["skipped_updates"]) == pytest.approx(
        (0, 0.5, 0), abs=0.02
    )


def test_at_a_tiny_rate_bf16_moves_the_saved_weights_as_fp32_does(policy_recipe, tmp_path):
    start = AutoModelForCausalLM.from_pretrained(policy_recipe["model"])
    rollout, _ = collect(rlhf.trainer(policy_recipe), copies=6)
    rollout.log_prob = rollout.distribution = None
    moves = []
    for precision in ("fp32", "bf16"):
        trainer = rlhf.trainer(policy_recipe, {"optimizer.lr": 1e-6}, precision=precision)
        trainer.learner.update(rollout, np.random.default_rng(0))
        trainer.save(tmp_path / precision)
        saved = AutoModelForCausalLM.from_pretrained(tmp_path / precision)
        pairs = zip(saved.parameters(), start.parameters(), strict=True)
        moves.append(torch.cat([(new - old).flatten() for new, old in pairs]).detach())
    assert moves[0].abs().max() == pytest.approx(2e-6, rel=0.1)  # Two updates of Adam.
    assert (moves[1] - moves[0]).norm() < 0.2 * moves[0].norm()


def test_the_saved_model_gives_the_same_numbers_in_plain_transformers(policy_recipe, chat_model, tmp_path):
    trainer = rlhf.trainer(policy_recipe, {"generation.temperature": 0.7}, model=chat_model)
    trainer.step()
    trainer.save(tmp_path / "saved")
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    rollout, _ = collect(trainer)
    expected = torch.cat([plain_log_prob(plain, *row, temperature=0.7) for row in rows_of(rollout)])
    assert_close(rollout.sampler_log_prob[rollout.action_mask], expected, atol=3e-5, rtol=0)
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template == tiny.TEMPLATE
    sampling = plain.generation_config
    assert (sampling.temperature, sampling.top_k, sampling.eos_token_id) == (0.7, 0, [EOS, tiny.END])
    with pytest.raises(rlhf.UserError, match="is not empty"):
        trainer.save(tmp_path / "saved")


def test_a_prompt_past_the_limit_is_left_out_and_counted(policy_recipe, capsys):
    trainer = rlhf.trainer(policy_recipe, {"data.max_prompt_tokens": 9})
    assert [prompt.row.prompt for prompt in trainer.prompts.train] == ["One", "One more", "x"]
    assert "Left out 2 of 5 training rows that do not fit 9 tokens" in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_frozen_layers_are_saved_exactly_as_they_came(policy_recipe, precision):
    run = rlhf.train(policy_recipe, freeze=0.5, precision=precision)
    start, end = (
        AutoModelForCausalLM.from_pretrained(name).state_dict()
        for name in (policy_recipe["model"], run.model)
    )
    assert {name for name in start if not torch.equal(start[name], end[name])} == {
        name for name in start if ".h.1." in name
    }


@pytest.mark.parametrize(("family", "dtype"), [("llama", torch.bfloat16), ("gpt_neox", torch.float32)])
def test_auto_takes_bf16_only_for_families_that_bear_it(policy_recipe, tmp_path, monkeypatch, family, dtype):
    monkeypatch.setattr("rlhf.models.hardware._has_bf16", lambda device: True)
    trainer = rlhf.trainer(policy_recipe, model=tiny.save_model(tmp_path / "model", family), precision="auto")
    assert trainer.model.dtype == trainer.memory_estimate.dtype == dtype


def test_tokens_that_the_policy_did_not_sample_are_context_and_never_actions(policy_recipe):
    trainer = rlhf.trainer(policy_recipe, critic="separate")
    (episode,) = trainer.collector.run([trainer.prompts.train[0]], [0])
    episode.completion_ids, episode.action_mask = [20, 30, 31, 21, 32], [True, False, False, True, False]
    episode.log_probs = [-1.0, -2.0]
    trainer.collector.score([episode])
    rollout = trainer.collector.annotate([episode])

    plain = AutoModelForCausalLM.from_pretrained(policy_recipe["model"])
    expected = plain_log_prob(plain, episode.prompt.ids, episode.completion_ids)[[0, 3]]
    for found in (rollout.reference_log_prob, trainer.learner.policy(rollout, Needs()).log_prob):
        assert_close(found[rollout.action_mask], expected, atol=3e-5, rtol=0)
    assert rollout.sampler_log_prob[0].tolist() == [-1, 0, 0, -2, 0, 0]
    assert rollout.rewards[0].tolist() == pytest.approx([0, 0, 0, episode.score.total, 0, 0])


def test_ppo_penalty_logs_the_learning_rate_that_it_used(policy_recipe):
    algorithm = {"name": "ppo-penalty", "trust_region": {"target": 0.5, "coefficient": 100}}
    # Whitened advantages have a variance of 1, so β₀ = √(1/(2·0.5)) = 1, and the rate is damped by √(β₀/β).
    assert rlhf.trainer(policy_recipe, algorithm=algorithm).step()["lr"] == pytest.approx(1e-4, rel=1e-3)


@pytest.mark.parametrize("epochs", [1, 2])
def test_metrics_of_the_ratio_are_logged_only_where_it_can_leave_1(policy_recipe, epochs):
    metrics = rlhf.trainer(policy_recipe, algorithm={"epochs": epochs}).step()
    assert (
        metrics["approx_kl"] > 0 if epochs > 1 else metrics.keys().isdisjoint({"approx_kl", "clip_fraction"})
    )


def test_a_reward_function_sees_the_trainers_progress(policy_recipe):
    def progress(prompts, trainer_state):
        return [trainer_state.global_step / trainer_state.max_steps] * len(prompts)

    run = rlhf.train(policy_recipe, rewards=[{"function": progress}])
    assert [line["reward"] for line in run.metrics] == [0, 0.5] and run.summary["eval"]["after"][
        "reward"
    ] == 1
