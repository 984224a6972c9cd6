"""Each kind of TARGET, through `plan`."""

import json
from pathlib import Path

import pytest
import torch

import coda_algebra as ca
from coda_algebra.cli import depth
from coda_algebra.cli.settings import BUILT_IN

hf = pytest.importorskip("transformers", reason="needs the hf extra")

SMALL = {
    "model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 256,
}  # fmt: skip
MINE = """
import torch
from torch import nn

def gated(x, w): return (x @ w).tanh()
class Layer(nn.Linear):
    def __init__(self, width): super().__init__(width, 2 * width, bias=False)
layer = Layer(32)
pair = layer, (torch.randn(48, 32),)
def built(tokens, width=32): return Layer(width), (), {"input": torch.randn(tokens, width)}
def misfit(tokens): return gated, (torch.randn(tokens, 3), torch.randn(4, 4))
def nothing(): pass
def branching(x, w): return x @ w if x.sum() > 0 else -x @ w
"""


def kinds(steps):
    return [step["kind"] for step in steps]


def config(entries=SMALL, **options):
    Path("config.json").write_text(json.dumps(entries, indent=1), **options)
    return "config.json"


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_block_fuses_and_is_proved(cli, name):
    data = cli("plan", name, "--json", "--html", "plan.html")
    steps = data["forward"] + data["backward"]
    assert data["proof"]["status"] == "proved" and "gemm" in kinds(steps) and data["backward"]
    assert all(step["ops"] == ["attention"] for step in steps if step["kind"] == "torch")
    drawn = [step for step in steps if step["kind"] != "torch"]
    assert Path("plan.html").read_text("utf-8").count("<dialog") == len(drawn)


def test_options_set_tokens_widths_dtype_and_inference(cli):
    words = ["plan", "swiglu", "--json", "--tokens=96", "-s", "hidden=64", "-s", "intermediate=32"]
    half, full = (cli(*words, "--inference", "--dtype", x) for x in ("float16", "float32"))
    assert half["backward"] == [] and half["forward"][-1]["products"] == [[96, 64, 32]]
    assert 2 * half["forward"][-1]["bytes"] == full["forward"][-1]["bytes"]


def test_tokens_are_cut_into_long_sequences_of_equal_length(cli, refused):
    assert "= 3, S = 3000" in cli("plan", "gpt", "--inference", "--tokens", "9000")
    assert "= 9001" in cli("plan", "gpt", "--inference", "--tokens", "9001")
    assert "give --batch" in refused("plan", config(), "--tokens", "9001")


@pytest.mark.parametrize(
    "words",
    [
        ["gated", "-i", "x=M K", "-i", "w=K 2*K", "-s", "K=32"],
        ["layer", "-i", "input=B S 32", "--batch", "2"],
        ["Layer", "-i", "input=M width", "-s", "width=32"],
        ["pair"],
        ["built"],
        ["branching", "-i", "x=M 32", "-i", "w=32 64", "--device", "cpu"],
    ],
    ids=lambda words: words[0],
)
def test_each_way_to_name_your_own_code(cli, words):
    Path("mine.py").write_text(MINE)
    data = cli("plan", f"mine.py:{words[0]}", *words[1:], "--tokens", "48", "--json")
    assert data["forward"][-1]["products"] == [[48, 64, 32]] and data["backward"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["absent.py:f"], "cannot read absent.py"),
        (["./absent"], "cannot read absent"),
        (["."], "cannot read config.json"),
        (["mine.py"], "it defines gated, Layer"),
        (["mine.py:gate"], "has no 'gate'"),
        (["mine.py:gated"], "--input"),
        (["mine.py:layer"], "needs example inputs"),
        (["mine.py:nothing"], "gives a NoneType"),
        (["mine.py:misfit"], "mine.py:5: def gated"),
        (["mine.py:gated", "-i", "x=M K", "-i", "w=K K"], "--set K="),
        (["mine.py:gated", "-i", "x=M 8", "-i", "v=8 8"], "'v'"),
        (["mine.py:branching", "-i", "x=M 8", "-i", "w=8 8"], "--device cpu"),
        (["llama", "-s", "hiden=8"], "it has: hidden"),
        (["llama", "-s", "hidden=0"], "positive integer"),
        (["llama", "-s", "hidden=100"], "divide hidden"),
        (["llama", "-s", "hidden"], "NAME=VALUE"),
        (["llama", "--batch", "3"], "does not divide"),
        (["llama", "--tokens", "0"], "--tokens"),
    ],
)
def test_a_bad_target_gets_a_short_message(refused, words, cause):
    Path("mine.py").write_text(MINE)
    assert cause in refused("plan", *words)


def test_a_shape_error_is_not_blamed_on_meta_tensors(refused):
    Path("mine.py").write_text(MINE)
    assert "--device" not in refused("plan", "mine.py:misfit")


def test_a_config_as_people_save_it_gives_the_same_plan(cli):
    clean = cli("plan", config())
    untidy = dict(reversed(SMALL.items())) | {"_comment": "née", "trained_by": {"steps": [1]}}
    assert cli("plan", config(untidy, encoding="utf-8-sig", newline="\r\n")) == clean
    assert cli("plan", ".") == clean and "\nproved: " in clean


def test_a_models_name_fetches_only_its_config(cli, refused, monkeypatch):
    def download(repository, name):
        return {("some/model", "config.json"): config()}[repository, name]

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert "attention" in cli("plan", "some/model", "--inference")
    assert "did you mean 'llama'" in refused("plan", "lama")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"model_type": "llama",\n}', "not valid JSON: "),
        ("[]", 'names no "model_type"'),
        ('{"model_type": "lamma"}', "'lamma', which transformers"),
        ('{"model_type": "LLAMA"}', "did you mean 'llama'"),
        ('{"model_type": "vit"}', "not a language model"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "config.json: Field 'hidden_size'"),
        ('{"model_type": "llama", "hidden_act": "SILU"}', "hidden_act is 'SILU'"),
        ('{"model_type": "llama", "num_hidden_layers": 5000}', "5000 layers"),
        ('{"model_type": "qwen3", "num_hidden_layers": 10000000000}', "10000000000 layers"),
    ],
)
def test_a_bad_config_gets_a_short_message(refused, text, cause):
    Path("config.json").write_text(text)
    assert cause in refused("plan", "config.json")


def test_a_models_own_code_runs_only_when_asked(cli, refused, tmp_path, monkeypatch):
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    Path("own.py").write_text(
        "import transformers as hf\nopen('ran', 'w').close()\n"
        "class Config(hf.LlamaConfig): model_type = 'own'\n"
        "class Model(hf.LlamaForCausalLM): config_class = Config\n"
    )
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    cli("plan", config(SMALL | code), "--inference")
    assert "--trust-remote-code" in refused("plan", config(SMALL | code | {"model_type": "own"}))
    assert not Path("ran").exists()
    assert "attention" in cli("plan", "config.json", "--inference", "--trust-remote-code")
    assert Path("ran").exists()


def test_a_70b_model_prints_its_layer_once(cli):
    large = {
        "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80,
        "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256,
    }  # fmt: skip
    text = cli("plan", config(SMALL | large))
    assert "(79 times)" in text and "attention (80 times)" in text
    assert len(text.splitlines()) < 100


class Layer(torch.nn.Linear):
    def __init__(self, number, activation):
        super().__init__(16, 16, device="meta")
        self.layer_idx, self.activation = number, activation

    def forward(self, x):
        return self.activation(self.layer_idx)(super().forward(x)).sort().values


class Stack(torch.nn.Module):
    def __init__(self, activation, kinds):
        super().__init__()
        self.config = hf.PretrainedConfig(kinds=kinds)
        self.layers = torch.nn.ModuleList(Layer(i, activation) for i in range(len(kinds)))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@pytest.mark.parametrize(
    ("activation", "kinds", "depths"),
    [
        (lambda i: torch.tanh, [0] * 9, [2, 3]),
        (lambda i: torch.tanh if i % 2 else torch.relu, [0, 1] * 7 + [0], [5, 7]),
        (lambda i: torch.tanh if i < 4 else torch.relu, [0] * 9, [2, 3, 9]),
        (lambda i: torch.tanh if i % 2 else torch.relu, [0] * 9, [2, 3, 9]),
        (lambda i: torch.relu if i == 4 else torch.tanh, [0] * 4 + [1] + [0] * 4, [9]),
    ],
    ids=["uniform", "alternating", "threshold", "alternating unannounced", "one odd layer"],
)
def test_counting_layers_gives_the_plan_that_tracing_them_all_does(activation, kinds, depths):
    model, x = Stack(activation, kinds), torch.empty(8, 16, device="meta", requires_grad=True)
    seen = []

    def plan():
        seen.append(len(model.layers))
        return ca.plan(model, x)

    counted = depth.extrapolated(model, len(kinds), plan)
    assert seen == depths and counted.parts == plan().parts
