"""The command, on folders that Hugging Face's Trainer wrote for tiny models."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import (
    Capture,
    adamw,
    assert_paired,
    assert_same,
    command,
    contents,
    holding,
    manifest_of,
    network,
    refusal,
    rewrite,
    train,
    trained,
)

import cubestep_torch

SIZES = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}


def bert() -> Any:
    """Its query, key and value have one shape, and its decoder's weights and bias are tied."""
    return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, intermediate_size=8))


def gpt2() -> Any:
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, n_positions=16))


def llama() -> Any:
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, intermediate_size=8))


def run(build: Callable[[], Any], folder: Path, resume: Path | None = None, **more: Any) -> Any:
    """Four steps with a falling rate, and a checkpoint after every second one."""
    torch.manual_seed(0 if resume is None else 1)
    tokens = torch.randint(16, (12, 6), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        output_dir=str(folder),
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        weight_decay=0.1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **more,
    )
    data = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = transformers.Trainer(build(), arguments, train_dataset=data)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def edit_config(folder: Path, **changes: Any) -> None:
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


@pytest.mark.parametrize(
    ("build", "optim"), [(bert, "adamw_torch"), (gpt2, "adamw_torch_fused"), (llama, "sgd")]
)
def test_one_command_converts_a_folder_each_way(
    build: Any, optim: str, tmp_path: Path, path: Path
) -> None:
    straight = run(build, tmp_path, optim=optim)
    command("from-torch", tmp_path / "checkpoint-4", path)
    assert_paired(path, straight.model, straight.optimizer)

    # The folder of step 4 is given the state of step 2, so nothing can come from the folder.
    middle, out = tmp_path / "checkpoint-2", tmp_path / "new" / "checkpoint-2"
    command("from-torch", middle, path)
    command("to-torch", tmp_path / "checkpoint-4", path, "--out", out)
    for name in ("optimizer.pt", "scheduler.pt"):
        assert_same(torch.load(out / name), torch.load(middle / name))
    assert_same(contents(out / "model.safetensors"), contents(middle / "model.safetensors"))
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1

    # Dropout's generator is no part of a cubestep checkpoint.
    (middle / "rng_state.pth").replace(out / "rng_state.pth")
    resumed = run(build, tmp_path / "resumed", out, optim=optim)
    assert_same(resumed.model.state_dict(), straight.model.state_dict())
    assert_same(resumed.optimizer.state_dict(), straight.optimizer.state_dict())


def test_skipped_steps_move_the_data_but_not_the_scheduler(tmp_path: Path, path: Path) -> None:
    run(gpt2, tmp_path)
    folder, out = tmp_path / "checkpoint-2", tmp_path / "out"
    torch.save(torch.amp.GradScaler("cpu", init_scale=4.0).state_dict(), folder / "scaler.pt")
    command("from-torch", folder, path, "--metadata", "note=kept")
    assert manifest_of(path)["loss_scale"]["scale"] == 4
    later = {"skipped_steps": 1, "loss_scale": {"scale": 2.0, "clean_steps": 0}}
    rewrite(path, lambda manifest, _: manifest.update(later))
    command("to-torch", folder, path, "--out", out)
    assert json.loads((out / "trainer_state.json").read_text())["global_step"] == 3
    assert torch.load(out / "scheduler.pt")["last_epoch"] == 2
    command("from-torch", out, path)
    assert later.items() <= manifest_of(path).items() and contents(path)[0]["user.note"] == "kept"


def test_a_frozen_layer_must_be_named(tmp_path: Path, path: Path, capsys: Capture) -> None:
    def build() -> Any:
        model = bert()
        model.bert.encoder.layer[0].requires_grad_(False)
        return model

    trainer, start = run(build, tmp_path), ("from-torch", tmp_path / "checkpoint-4", path)
    assert "pass --frozen" in refusal(capsys, *start)
    command(*start, "--frozen", "bert.encoder.layer.0.*")
    assert_paired(path, trainer.model, trainer.optimizer)


def test_an_order_that_is_not_certain_is_refused(
    tmp_path: Path, path: Path, capsys: Capture, monkeypatch: pytest.MonkeyPatch
) -> None:
    trainer, folder = run(bert, tmp_path), tmp_path / "checkpoint-4"
    start = ("from-torch", folder, path)
    edit_config(folder, transformers_version="4.0.0")
    assert "install transformers 4.0.0" in refusal(capsys, *start)
    command(*start, "--in-model-order")
    assert_paired(path, trainer.model, trainer.optimizer)

    edit_config(folder, architectures=["Mine"])
    assert "Mine, is not one of transformers' own" in refusal(capsys, *start, "--in-model-order")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "is not installed: pass --names" in refusal(capsys, *start, "--in-model-order")
    names = tmp_path / "names.txt"
    names.write_text("\n".join(cubestep_torch.parameter_names(trainer.model, trainer.optimizer)))
    path.unlink()
    command(*start, "--names", names)
    assert_paired(path, trainer.model, trainer.optimizer)


def test_weights_in_shards_and_under_older_names_are_found(tmp_path: Path, path: Path) -> None:
    trainer, folder, out = run(bert, tmp_path), tmp_path / "checkpoint-4", tmp_path / "out"
    weights = contents(folder / "model.safetensors")[1]
    (folder / "model.safetensors").unlink()
    older = {key.replace("Norm.weight", "Norm.gamma"): value for key, value in weights.items()}
    files = {key: f"model-0000{at % 2 + 1}-of-00002.safetensors" for at, key in enumerate(older)}
    for file in set(files.values()):
        own = {key: value for key, value in older.items() if files[key] == file}
        save_file(own, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    command("from-torch", folder, path)
    assert_paired(path, trainer.model, trainer.optimizer)
    command("to-torch", folder, path, "--out", out)
    assert [file.name for file in out.glob("model*")] == ["model.safetensors"]
    assert_same(contents(out / "model.safetensors")[1], weights)


@pytest.mark.parametrize("wide", ["lm_head.weight", "experts.down_proj", "mlp.gate.weight"])
def test_each_renamed_weight_keeps_its_type(wide: str, tmp_path: Path, path: Path) -> None:
    """Mixtral's files have a weight for each expert, which transformers joins as it loads them."""
    torch.manual_seed(0)
    sizes = SIZES | {"intermediate_size": 8, "num_key_value_heads": 2, "num_local_experts": 2}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data if name.endswith(wide) else parameter.data.bfloat16()
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16, torch.float32}
    model, optimizer = trained(model=model)
    folder, out = tmp_path / "checkpoint-3", tmp_path / "out"
    model.save_pretrained(folder)
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    assert contents(folder / "model.safetensors")[1].keys() != model.state_dict().keys()

    command("from-torch", folder, path, "--in-model-order")
    assert_paired(path, model, optimizer)
    command("to-torch", folder, path, "--out", out, "--in-model-order")
    assert_same(contents(out / "model.safetensors")[1], dict(model.state_dict()))


def test_a_folder_takes_its_weights_and_its_average(
    tmp_path: Path, path: Path, capsys: Capture
) -> None:
    run(gpt2, tmp_path)
    early, late, out = (tmp_path / name for name in ("checkpoint-2", "checkpoint-4", "out"))
    command("from-torch", late, path, "--adopted")
    assert contents(path)[0]["user.global_step"] == "4"
    average = {"transformer.ln_f.bias/average_weights": torch.arange(1.0, 9.0)}
    rewrite(path, lambda _, entries: entries.update(average))
    start = ("to-torch", early, path, "--out", out)
    assert "pass --weights FILE" in refusal(capsys, *start)
    command(*start, "--weights", late / "model.safetensors")
    assert_same(contents(out / "model.safetensors"), contents(late / "model.safetensors"))
    command("from-torch", out, path)
    assert_same({key: contents(path)[1][key] for key in average}, average)


def test_a_folder_of_accelerate_goes_there_and_back(tmp_path: Path, path: Path) -> None:
    accelerator = accelerate.Accelerator(cpu=True)
    model = network()
    optimizer = torch.optim.AdamW(model.named_parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    model, wrapped, stepped = accelerator.prepare(model, optimizer, scheduler)
    for step in range(5):
        train(model, wrapped, [step])
        stepped.step()
        accelerator.save_state(tmp_path / str(step))
    command("from-torch", tmp_path / "4", path)
    assert_paired(path, model, optimizer)
    cubestep_torch.save(model, wrapped, path)
    command("to-torch", tmp_path / "1", path, "--out", tmp_path / "out")
    for name in ("optimizer.bin", "scheduler.bin"):
        assert_same(torch.load(tmp_path / "out" / name), torch.load(tmp_path / "4" / name))


def test_the_names_of_a_live_peft_model_fit_its_folder(tmp_path: Path, path: Path) -> None:
    in_files = {
        "q.lora_A.default.weight": "q.lora_A.weight",
        "k.lora_A.default.weight": "k.lora_A.weight",
        "k.lora_magnitude_vector.default.weight": "k.lora_magnitude_vector",
        "words.lora_embedding_A.default": "words.lora_embedding_A",
        "head.modules_to_save.default.weight": "head.weight",
    }
    model, optimizer = trained(adamw, holding(dict.fromkeys(in_files, (2, 2))))
    weights = {in_files[name]: values for name, values in model.state_dict().items()}
    save_file(weights, tmp_path / "adapter_model.safetensors")
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    names = tmp_path / "names.txt"
    names.write_text("\n".join(cubestep_torch.parameter_names(model, optimizer)))
    command("from-torch", tmp_path, path, "--names", names)
    resumed = adamw(other := holding(dict.fromkeys(in_files, (2, 2))))
    cubestep_torch.load(other, resumed, path)
    assert_same(other.state_dict(), model.state_dict())
    assert_same(resumed.state_dict(), optimizer.state_dict())


def test_a_folder_is_never_overwritten(tmp_path: Path, path: Path, capsys: Capture) -> None:
    run(gpt2, tmp_path)
    folder = tmp_path / "checkpoint-2"
    command("from-torch", folder, path)
    assert "exists" in refusal(capsys, "to-torch", folder, path, "--out", folder)
    assert "inside" in refusal(capsys, "to-torch", folder, path, "--out", folder / "new")
