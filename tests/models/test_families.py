"""Whole models, unpatched: the loss, the logits and every gradient are eager's."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from models import zoo
from models.parity import assert_matches, assert_same, fused, left_to_torch, results, steps

import coda_algebra as ca

ALLOWED = {"embedding", "preparation", "attention"}


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_family_matches_eager(family, device):
    model = zoo.language_model(family, device)
    assert_matches(model, **zoo.batch(device), pick=zoo.loss_and_logits, tolerance=1e-4)


def test_plain_gpt_matches_eager(device):
    model = zoo.shaken(zoo.PlainGPT()).to(device, zoo.DTYPES[device])
    assert_matches(model, **zoo.batch(device), pick=lambda out: out[1], tolerance=1e-4)


def test_dropout_draws_eagers_masks():
    assert_matches(zoo.PlainGPT(dropout=0.25).double(), **zoo.batch())
    plan = ca.plan(zoo.PlainGPT(dropout=0.25), **zoo.batch())
    assert "dropout_mask" in left_to_torch(plan)
    assert "dropout" not in left_to_torch(plan)
    assert "keep_mask" in plan.describe()


@pytest.mark.gpu
def test_dropout_draws_eagers_masks_on_the_gpu():
    model = zoo.PlainGPT(dropout=0.25).to("cuda", torch.bfloat16)
    batch, logits = zoo.batch("cuda"), []
    with fused("cuda"):
        for run in (model, ca.compile(model)):
            torch.manual_seed(3)
            logits.append(run(**batch)[0].float())
    assert (logits[1] - logits[0]).norm() < 0.03 * logits[0].norm()


@functools.cache
def plan_of(family, layers):
    widths = {"hidden_size": 2048, "intermediate_size": 8192, "head_dim": 128}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
    model = zoo.language_model(family, "meta", num_hidden_layers=layers, **widths, **heads)
    return ca.plan(model, **zoo.batch("meta", (4, 2048)))


def launches_per_layer(family, direction, *kinds):
    plans = plan_of(family, 2), plan_of(family, 3)
    two, three = (sum(len(steps(plan, direction, kind)) for kind in kinds) for plan in plans)
    return three - two


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_llama_leaves_only_attention_and_preparation_to_pytorch(direction):
    assert set(left_to_torch(plan_of("llama", 3), direction)) <= ALLOWED


@pytest.mark.parametrize(("family", "post_norms"), [("llama", 0), ("qwen3", 0), ("gemma2", 2)])
def test_a_layer_takes_no_more_steps_than_the_papers(family, post_norms):
    assert launches_per_layer(family, "forward", "gemm", "rows") <= 4 + post_norms
    assert launches_per_layer(family, "backward", "gemm", "rows") <= 9 + post_norms


def test_written_out_attention_matches_eager():
    model = zoo.language_model(attn_implementation="eager")
    assert_matches(model, **zoo.batch(), pick=zoo.loss_and_logits, tolerance=1e-4)


def test_an_encoder_with_padding_matches_eager():
    config = hf.BertConfig(
        vocab_size=zoo.VOCABULARY, hidden_size=32, num_hidden_layers=2, num_attention_heads=2,
        intermediate_size=48,
    )  # fmt: skip
    mask = torch.ones(2, 37, dtype=torch.long)
    mask[0, 30:] = 0
    model = zoo.shaken(hf.BertForMaskedLM(config)).double()
    assert_matches(model, **zoo.batch(), attention_mask=mask, pick=zoo.loss_and_logits)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_weights_on_real_text(name):
    try:
        tokenizer = hf.AutoTokenizer.from_pretrained(name)
        model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    text = "Beautiful is better than ugly. Explicit is better than implicit. Readability counts."
    ids = tokenizer(text, return_tensors="pt").input_ids
    batch = {"input_ids": ids, "labels": ids}
    with fused():
        got = results(ca.compile(model), (), batch, zoo.loss_and_logits)
    # Eager's float32 loss puts errors of 2e-3 in GPT-2's gradients, so the reference is float64.
    model.zero_grad()
    model.double().loss_function = lambda logits, labels, **_: F.cross_entropy(
        logits[0, :-1], labels[0, 1:]
    )
    exact = results(model, (), batch, zoo.loss_and_logits)
    assert_same({name: x.double() for name, x in got.items()}, exact, tolerance=5e-4)
