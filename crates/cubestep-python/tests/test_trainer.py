"""A pretrained model under Hugging Face's Trainer."""

import random
from pathlib import Path
from typing import Any

import peft
import pytest
import torch
import transformers

from cubestep_torch import optim

STEPS = 8
WORDS = [["cat", "dog", "horse", "sheep", "mouse"], ["red", "green", "blue", "yellow", "pink"]]


def examples(name: str) -> list[dict[str, Any]]:
    """Lists of animals, and lists of colours."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    chance = random.Random(0)
    texts = [(" ".join(chance.choices(WORDS[index % 2], k=4)), index % 2) for index in range(64)]
    return [{**tokenizer(text), "labels": label} for text, label in texts]


def losses(
    name: str, kind: type, folder: Path, *, device: str, has_lora: bool, resume: Path | None = None
) -> list[float]:
    transformers.set_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, dtype=torch.float32
    )
    if has_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=4))
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        warmup_steps=2,
        logging_steps=1,
        save_steps=STEPS // 2,
        save_strategy="no" if resume else "steps",
        use_cpu=device == "cpu",
        disable_tqdm=True,
        report_to=[],
    )
    settings = {"lr": 5e-3 if has_lora else 2e-4}
    trainer = transformers.Trainer(
        model, arguments, train_dataset=examples(name), optimizer_cls_and_kwargs=(kind, settings)
    )
    trainer.train(resume_from_checkpoint=resume and str(resume / f"checkpoint-{STEPS // 2}"))
    assert type(trainer.optimizer.optimizer) is kind
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


@pytest.mark.parametrize("has_lora", [False, True])
def test_the_losses_are_pytorchs_and_a_run_resumes_in_both_directions(
    has_lora: bool, device: str, tmp_path: Path, request: pytest.FixtureRequest
) -> None:
    name = request.config.getoption("--model")
    kinds = {"ours": optim.AdamW, "theirs": torch.optim.AdamW}
    runs = {
        whose: losses(name, kind, tmp_path / whose, device=device, has_lora=has_lora)
        for whose, kind in kinds.items()
    }
    want = runs["theirs"]
    assert want[-1] < want[0] - 0.02
    assert runs["ours"] == pytest.approx(want, abs=2e-4)
    for whose, other in [("ours", "theirs"), ("theirs", "ours")]:
        resumed = losses(
            name, kinds[whose], tmp_path, device=device, has_lora=has_lora, resume=tmp_path / other
        )
        assert resumed == pytest.approx(want, abs=2e-4)
