"""SFT's and DPO's losses and gradients, in micro-batches, against TRL's on the whole batch in one pass."""

import pytest
import torch
from datasets import Dataset
from torch.testing import assert_close
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import rlhf
from rlhf.trainers.dpo import DIVERGENCES, PAIR_LOSSES
from tests import tiny

ROWS = [{"prompt": f"Q{n}", "chosen": "yes" + "!" * n, "rejected": "no" * (4 - n)} for n in range(4)]
DPO = [
    *({"loss_type": name, "label_smoothing": 0.1} for name in PAIR_LOSSES),
    *({"loss_type": ["sigmoid", "ipo"], "f_divergence_type": name} for name in DIVERGENCES),
    {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]},
    {"loss_type": ["sigmoid", "sft"], "use_weighting": True},
    {"loss_type": ["udpo", "sft"], "ld_alpha": 0.3},
]
CASES = [
    *(("dpo", "llama", keys) for keys in DPO),
    *(("sft", "llama", {"loss_type": name}) for name in ("nll", "dft")),
    *((task, family, {}) for task in ("sft", "dpo") for family in ("qwen3_moe", "gemma2", "bloom")),
]


def trl_loss(task, model, reference, examples, keys, folder):
    shared = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False} | keys
    given = {"model": model, "processing_class": tiny.make_tokenizer(tiny.TEMPLATE)}
    if task == "sft":
        rows = [{"input_ids": ids, "labels": [-100] * start + ids[start:]} for (ids,), start in examples]
        trainer = SFTTrainer(**given, args=SFTConfig(folder, **shared), train_dataset=Dataset.from_list(rows))
    else:
        rows = [
            {"prompt_ids": chosen[:start], "chosen_ids": chosen[start:], "rejected_ids": rejected[start:]}
            for (chosen, rejected), start in examples
        ]
        config = DPOConfig(folder, beta=0.3, **shared)
        trainer = DPOTrainer(**given, ref_model=reference, args=config, train_dataset=Dataset.from_list(ROWS))
    return trainer.compute_loss(model, trainer.data_collator(rows))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("task", "family", "keys"), CASES, ids=str)
def test_the_loss_and_its_gradient_are_trls(tmp_path, task, family, keys):
    changes = {"router_aux_loss_coef": 0.5} if "moe" in family else {}
    start = tiny.save_model(tmp_path / "start", family, tiny.TEMPLATE, **changes)
    recipe = {"task": task, "model": start, "data": {"train": tiny.write_rows(tmp_path / "rows.jsonl", ROWS)}}
    recipe |= {"precision": "fp32", "batch_size": 4, "steps": 9, "token_budget": 60, "trl": keys}
    trainer = rlhf.trainer(recipe | ({"beta": 0.3} if task == "dpo" else {}), {"optimizer.lr": 1e-3})
    trainer.step()  # Away from the reference, where the losses differ.
    trainer.save(tmp_path / "moved")
    examples = list(map(trainer.dataset.encode, trainer.dataset.train))

    model, reference = (
        AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
        for name in (tmp_path / "moved", start)
    )
    expected = trl_loss(task, model, reference, examples, keys, str(tmp_path))
    expected.backward()
    assert trainer._measure(examples)["loss"] == pytest.approx(expected.item(), rel=2e-4, abs=1e-8)
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    assert_close(trainer.optimizer.take_gradient(), gradient, atol=3e-4 * gradient.abs().max(), rtol=0)
