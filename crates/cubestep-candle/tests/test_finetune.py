"""The example `finetune`, on tiny models, beside Hugging Face's own libraries.

CUBESTEP_EXAMPLES names the folder of the built examples.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import peft
import pytest
import tokenizers
import torch
import transformers

PROGRAM = Path(os.environ["CUBESTEP_EXAMPLES"]) / "finetune"
TEXT = (Path(__file__).parents[1] / "LICENSE-APACHE").read_text()
CONTEXT = 16
VOCABULARY = 300
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    # Weights this large make the loss depend on every part of the model.
    "initializer_range": 0.3,
}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def save_model(folder: Path, config: Any, **options: Any) -> Path:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for vector in (own for own in model.parameters() if own.ndim == 1):
            vector.add_(torch.randn_like(vector) / 4)
    model.to(torch.bfloat16).save_pretrained(folder, **options)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], vocab_size=VOCABULARY, show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer).save_pretrained(
        folder
    )
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory: pytest.TempPathFactory) -> Path:
    config = transformers.LlamaConfig(
        **SIZES, tie_word_embeddings=True, rope_parameters=LLAMA_3_ROPE
    )
    return save_model(tmp_path_factory.mktemp("llama"), config)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A model with biases and an output layer of its own, in several files."""
    config = transformers.Qwen2Config(**SIZES, tie_word_embeddings=False)
    return save_model(tmp_path_factory.mktemp("qwen"), config, max_shard_size="40KB")


@pytest.fixture(autouse=True)
def folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """Each test has a folder with the text, an empty cache, and no hub."""
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT[:2000])
    with socket.create_server(("127.0.0.1", 0)) as closed:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("HF_TOKEN", raising=False)


def command(model: Path | str, options: str) -> list[Any]:
    return [PROGRAM, "text.txt", f"--model={model}", f"--context={CONTEXT}", *options.split()]


def finetune(model: Path | str, options: str) -> str:
    done = subprocess.run(command(model, options), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def refusal(model: Path | str, options: str = "") -> str:
    done = subprocess.run(command(model, options), capture_output=True, text=True, check=False)
    assert done.returncode == 1, done.stderr
    return done.stderr


def losses(output: str) -> tuple[float, float]:
    last = re.fullmatch(r"held-out loss (\S+) -> (\S+)", output.splitlines()[-1])
    assert last is not None
    return float(last[1]), float(last[2])


def windows_of(folder: Path | str) -> torch.Tensor:
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokens = tokenizer.encode(Path("text.txt").read_text()).ids
    return torch.tensor(tokens).unfold(0, CONTEXT + 1, CONTEXT)


def loss_of(model: Any, windows: torch.Tensor) -> torch.Tensor:
    return model(windows, labels=windows).loss


def in_f32(folder: Path | str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", ""),
        ("qwen", "--muon --rank=4 --weights=bf16 --rounding=stochastic"),
        ("qwen", "--full"),
        ("llama", "--full --muon --weights=bf16 --rounding=split --moments=8bit --state-on-host"),
    ],
)
def test_hugging_face_finds_the_same_losses_before_and_after(
    name: str, options: str, request: pytest.FixtureRequest
) -> None:
    pretrained = request.getfixturevalue(name)
    lr = 3e-3 if "--full" in options else 3e-2
    output = finetune(pretrained, f"--steps=12 --lr={lr} {options}")
    before, after = losses(output)
    assert after < before - 0.05

    if "--full" in options:
        tuned = transformers.AutoModelForCausalLM.from_pretrained("finetuned").float()
        assert tuned.config.dtype == (torch.bfloat16 if "bf16" in options else torch.float32)
        # The frequencies of a model that was loaded in bf16 stay in f32.
        assert tuned.model.rotary_emb.inv_freq.equal(in_f32(pretrained).model.rotary_emb.inv_freq)
    else:
        tuned = peft.AutoPeftModelForCausalLM.from_pretrained("finetuned", dtype=torch.float32)
    windows = windows_of("finetuned")
    held_out = windows[-(len(windows) // 10) :]
    assert loss_of(in_f32(pretrained), held_out).item() == pytest.approx(before, abs=2e-4)
    assert loss_of(tuned, held_out).item() == pytest.approx(after, abs=2e-4)
    assert transformers.AutoTokenizer.from_pretrained("finetuned")("License").input_ids
    assert output.index("sample before:") < output.index("sample after:")
    assert "<polyline" in Path("finetuned/loss.svg").read_text()


@pytest.mark.parametrize("is_full", [False, True])
def test_each_step_has_pytorchs_loss(is_full: bool, llama: Path) -> None:
    # With four windows to train on, each step has them all, in whatever order.
    tokenizer = tokenizers.Tokenizer.from_file(f"{llama}/tokenizer.json")
    Path("text.txt").write_text(tokenizer.decode(tokenizer.encode(TEXT).ids[: 5 * CONTEXT + 4]))
    windows = windows_of(llama)
    assert len(windows) == 5
    model = in_f32(llama)
    if not is_full:
        # A step at this rate leaves the adapters as they began.
        finetune(llama, "--steps=1 --lr=1e-30 --out=start")
        model = peft.PeftModel.from_pretrained(model, "start", is_trainable=True)
    trained = [own for own in model.parameters() if own.requires_grad]
    groups = [
        {"params": [own for own in trained if own.ndim > 1]},
        {"params": [own for own in trained if own.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3)
    curve = transformers.get_cosine_schedule_with_warmup(optimizer, 2, 13).lr_lambdas[0]
    expected = []
    for step in range(1, 13):
        for group in optimizer.param_groups:
            group["lr"] = 3e-3 * curve(step)
        optimizer.zero_grad()
        loss = loss_of(model, windows[:4])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        expected.append(loss.item())

    finetune(llama, "--steps=12 --lr=3e-3" + is_full * " --full")
    progress = json.loads(Path("finetuned/checkpoint-12/progress.json").read_text())
    assert progress["losses"] == pytest.approx(expected, rel=1e-3)


def test_a_killed_run_resumes_with_the_same_bits(llama: Path) -> None:
    options = "--steps=30 --save-every=2 --full --muon --weights=bf16 --rounding=split8"
    whole = finetune(llama, f"{options} --out=whole")
    with subprocess.Popen(command(llama, options), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(Path("finetuned").glob("checkpoint-*")):
            time.sleep(0.005)
        process.kill()
    resumed = finetune(llama, options)

    step = re.search(r"resuming after step (\d+)", resumed)
    assert step is not None
    assert int(step[1]) < 30
    assert losses(resumed) == losses(whole)
    for file in ("model.safetensors", "checkpoint-30/progress.json"):
        assert Path("finetuned", file).read_bytes() == Path("whole", file).read_bytes()
    assert [own.name for own in Path("finetuned").glob("*checkpoint*")] == ["checkpoint-30"]


def test_a_folder_keeps_its_own_run(llama: Path, qwen: Path) -> None:
    finetune(llama, "--steps=2")
    adapter = Path("finetuned/adapter_model.safetensors").read_bytes()
    assert "--muon as false" in refusal(llama, "--muon")
    assert "more than --steps 1" in refusal(llama, "--steps=1")
    assert "another model" in refusal(qwen)
    assert "other files" in refusal(llama, f"--out={qwen}")
    Path("text.txt").write_text(TEXT[1000:3000])
    assert "another text" in refusal(llama)
    weights = Path("finetuned/checkpoint-2/weights.safetensors")
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    Path("text.txt").write_text(TEXT[:2000])
    assert "weights.safetensors is damaged" in refusal(llama)
    shutil.rmtree("finetuned/checkpoint-2")
    assert "no run to resume" in refusal(llama)
    assert Path("finetuned/adapter_model.safetensors").read_bytes() == adapter


def test_a_text_from_windows_and_a_tokenizer_of_fixed_length_change_nothing(llama: Path) -> None:
    clean = losses(finetune(llama, "--steps=1 --out=clean"))
    Path("text.txt").write_text(TEXT[:2000], encoding="utf-8-sig", newline="\r\n")
    shutil.copytree(llama, "model")
    tokenizer = tokenizers.Tokenizer.from_file("model/tokenizer.json")
    tokenizer.enable_truncation(128)
    tokenizer.save("model/tokenizer.json")
    assert losses(finetune("model", "--steps=1")) == clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read text.txt"),
        (b"", "is empty"),
        (b" \n", "is empty"),
        (b"Too short.", "too short"),
        (TEXT.encode("utf-16"), "UTF-16"),
        (("\N{POUND SIGN}" + TEXT).encode("latin-1"), "save it as UTF-8"),
    ],
    ids=["missing", "empty", "blank", "short", "utf-16", "latin-1"],
)
def test_a_bad_text_is_refused_before_anything_is_written(
    content: bytes | None, cause: str, llama: Path
) -> None:
    Path("text.txt").unlink()
    if content is not None:
        Path("text.txt").write_bytes(content)
    assert cause in refusal(llama)
    assert not Path("finetuned").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gpt2"}, '"gpt2"'),
        ({"hidden_act": "gelu"}, '"gelu"'),
        ({"rope_parameters": {"rope_type": "yarn"}}, '"yarn"'),
        ({"max_position_embeddings": 8}, "limit of 8"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"tie_word_embeddings": False}, "lm_head"),
    ],
)
def test_a_model_that_would_compute_otherwise_is_refused(
    change: dict[str, Any], cause: str, llama: Path
) -> None:
    shutil.copytree(llama, "model")
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert cause in refusal("model")
    assert not Path("finetuned").exists()


@pytest.fixture
def hub(qwen: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[ThreadingHTTPServer]:
    """A hub with the model `tiny/qwen`. The first download of its last file breaks off."""
    to_break = [max(qwen.glob("*.safetensors")).name]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            model, _, name = self.path.partition("/resolve/main/")
            if model != "/tiny/qwen" or not (qwen / name).exists():
                self.send_error(404)
                return
            content = (qwen / name).read_bytes()
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if name in to_break:
                to_break.clear()
                content = content[:-1]
            self.wfile.write(content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


def test_a_model_from_the_hub_needs_the_network_until_it_is_whole(hub: ThreadingHTTPServer) -> None:
    assert "no such model" in refusal("tiny/other")
    assert "cannot download" in refusal("tiny/qwen")
    online = losses(finetune("tiny/qwen", "--steps=1 --out=online"))
    hub.shutdown()
    hub.server_close()
    assert losses(finetune("tiny/qwen", "--steps=1")) == online
    assert Path("finetuned/tokenizer_config.json").exists()
    assert "the hub cannot be reached" in refusal("tiny/other")
