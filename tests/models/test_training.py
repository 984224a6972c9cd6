"""The ways in which people train: autocast, checkpointing, adapters, the Trainer, generation."""

import copy
import importlib
import pickle
from unittest import mock

import pytest
import torch
import transformers as hf
from models import zoo
from models.parity import (
    assert_as_accurate,
    assert_matches,
    fused,
    left_to_torch,
    regions_run,
    results,
    steps,
)

import coda_algebra as ca
from coda_algebra.runtime.function import Bound


def check(model, device, fast=None, pick=zoo.loss, **batch):
    assert_matches(model, **zoo.batch(device) | batch, fast=fast, pick=pick, tolerance=1e-4)


def test_the_torch_compile_backend(device):
    importlib.import_module("coda_algebra.capture")  # registers it where it is not installed
    model, batch = zoo.language_model(device=device), zoo.batch(device)
    with fused(device):
        got = torch.compile(model, backend="coda")(**batch).loss
    torch.testing.assert_close(got, model(**batch).loss, rtol=2e-3, atol=0)


def test_autocast_with_float32_weights(device):
    model, batch = zoo.language_model(device=device, dtype=torch.float32), zoo.batch(device)
    batch["output_hidden_states"] = True

    def pick(out):
        return out.loss, out.logits.detach(), out.hidden_states[1].detach()

    def under_autocast(module):
        module = copy.copy(module) if module is model else module
        module.forward = torch.autocast(device, torch.bfloat16)(module.forward)
        return results(module, (), batch, pick)

    with fused(device):
        got = under_autocast(ca.compile(model))
    assert [got[f"output {i}"].dtype for i in range(3)] == [
        torch.float32,
        torch.bfloat16,
        torch.float32,
    ]
    assert got["gradient of lm_head.weight"].dtype == torch.float32
    assert_as_accurate(got, under_autocast(model), results(model, (), batch, pick))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, device):
    model = zoo.language_model(device=device)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check(model, device)


def test_a_cache_under_autocast_leaves_nothing_more_to_pytorch():
    model = zoo.language_model(use_cache=True, num_hidden_layers=1)
    with torch.autocast("cpu", torch.bfloat16):
        plan = ca.plan(model, **zoo.batch())
    left = left_to_torch(plan) + left_to_torch(plan, "backward")
    assert set(left) == {"embedding", "preparation", "attention"}


def test_checkpointed_layers_are_fused():
    model = zoo.language_model()
    model.gradient_checkpointing_enable()
    assert regions_run(model, **zoo.batch()) == 5  # either side of two attentions, and the head


def test_batch_and_sequence_may_both_change():
    model = zoo.language_model()
    fast = ca.compile(model)
    for shape in [(2, 37), (3, 21), (1, 9)]:
        check(model, "cpu", fast, **zoo.batch(shape=shape))
        assert type(fast(**zoo.batch(shape=shape)).logits) is not torch.Tensor  # the loss is fused


def test_checkpointing_saves_less():
    def saved_bytes(model):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            ca.compile(model)(**zoo.batch(shape=(8, 128)))
        return sum(x.nbytes for x in saved if not isinstance(x, torch.nn.Parameter))

    model = zoo.language_model(num_hidden_layers=3)
    plain = saved_bytes(model)
    model.gradient_checkpointing_enable()
    assert saved_bytes(model) < plain / 2


def test_lora_adapters_change_the_output_and_receive_gradients(device):
    peft = pytest.importorskip("peft")
    targets = ["q_proj", "v_proj", "down_proj", "lm_head"]
    config = peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(zoo.language_model(device=device), config)
    check(model, device, pick=zoo.loss_and_logits)
    assert all(p.grad.any() for name, p in model.named_parameters() if "lora" in name)


def test_a_hook_added_after_the_first_call(device):
    model = zoo.language_model(device=device)
    fast = ca.compile(model)
    fast(**zoo.batch(device))
    model.model.norm.register_forward_hook(lambda module, args, output: 2 * output)
    check(model, device, fast, zoo.loss_and_logits)


def test_tied_embedding_stays_tied_and_unchanged(device):
    model = zoo.language_model(device=device, tie_word_embeddings=True)
    torch.nn.init.constant_(model.model.norm.weight, 2)
    before = model.lm_head.weight.detach().clone()
    check(model, device)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.lm_head.weight, before)


@pytest.mark.parametrize("trained", ["norm", "lm_head"])
def test_frozen_weights_get_no_gradient_and_no_gemm(trained, device):
    model = zoo.language_model(device=device)

    def flops():
        plan = ca.plan(model, **zoo.batch(device))
        return sum(s["flops"] for way in ("forward", "backward") for s in steps(plan, way, "gemm"))

    everything = flops()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    with fused(device):
        ca.compile(model)(**zoo.batch(device)).loss.backward()
    assert all((p.grad is not None) == p.requires_grad for p in model.parameters())
    assert flops() < 0.7 * everything
    check(model, device)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_with_labels(mode, device):
    model = zoo.language_model(device=device).eval()
    with mode():
        check(model, device, pick=zoo.loss_and_logits)
        assert not steps(ca.plan(model, **zoo.batch(device)), "backward")


def test_gradient_accumulation_with_items_in_batch(device):
    model, batch = zoo.language_model(device=device), zoo.batch(device)
    fast = ca.compile(model)
    batch["labels"][:, 6:] = -100  # five scored tokens in each of two rows
    with fused(device):
        mean = model(**batch).loss
        torch.testing.assert_close(
            fast(**batch, num_items_in_batch=40).loss, mean / 4, rtol=3e-3, atol=0
        )
        for _ in range(2):
            fast(**batch, num_items_in_batch=torch.tensor(20, device=device)).loss.backward()
        (expected,) = torch.autograd.grad(mean, model.lm_head.weight)
        assert (model.lm_head.weight.grad - expected).norm() < 0.03 * expected.norm()
        batch["labels"][:] = -100
        assert fast(**batch, num_items_in_batch=40).loss == 0


def test_left_padding_leaves_real_tokens_alone(device):
    model, ids = zoo.language_model(device=device), zoo.batch(device)["input_ids"]
    mask = torch.ones_like(ids)
    mask[:, :2] = 0
    with fused(device):
        padded = ca.compile(model)(input_ids=ids, attention_mask=mask).logits[:, 2:].float()
    alone = model(input_ids=ids[:, 2:]).logits.float()
    assert (padded - alone).norm() < (1e-5 if device == "cpu" else 0.03) * alone.norm()


def test_packed_sequences_do_not_see_each_other(device):
    positions = torch.cat([torch.arange(20), torch.arange(17)]).expand(2, -1).to(device)
    check(zoo.language_model(device=device), device, position_ids=positions)


def test_yarn_scales_the_tables(device):
    rope = {
        "rope_type": "yarn",
        "factor": 4.0,
        "rope_theta": 1e4,
        "original_max_position_embeddings": 64,
    }
    check(zoo.language_model(device=device, rope_parameters=rope), device)


def test_generate():
    model, prompt = zoo.language_model(use_cache=True).eval(), zoo.batch(shape=(1, 5))["input_ids"]
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    with fused():
        got = ca.compile(model).generate(prompt, **options)
    assert torch.equal(got, model.generate(prompt, **options))


def test_the_trainer(tmp_path):
    pytest.importorskip("accelerate")
    rows = [{name: x[0] for name, x in zoo.batch().items()} for _ in range(8)]
    arguments = hf.TrainingArguments(
        tmp_path, max_steps=2, per_device_train_batch_size=2, gradient_accumulation_steps=2,
        optim="sgd", learning_rate=0.1, use_cpu=True, report_to=[], save_steps=2, disable_tqdm=True,
    )  # fmt: skip
    model = zoo.language_model()
    eager = hf.Trainer(copy.deepcopy(model), arguments, train_dataset=rows, eval_dataset=rows)
    ours = hf.Trainer(ca.compile(model), arguments, train_dataset=rows, eval_dataset=rows)
    with fused():
        assert eager.train().training_loss == pytest.approx(ours.train().training_loss, rel=1e-5)
        assert eager.evaluate()["eval_loss"] == pytest.approx(
            ours.evaluate()["eval_loss"], rel=1e-5
        )
    saved = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
    torch.testing.assert_close(saved.state_dict(), eager.model.state_dict(), rtol=1e-4, atol=1e-6)


def test_the_compiled_module_is_the_same_module():
    model = zoo.language_model()
    attributes = dict(vars(model))
    fast = ca.compile(model)
    fast(**zoo.batch())
    assert isinstance(fast, type(model))
    assert vars(model).keys() == attributes.keys()
    assert all(a is b for a, b in zip(fast.parameters(), model.parameters(), strict=True))
    zoo.language_model().load_state_dict(fast.state_dict(), strict=True)
    assert not fast.eval().training
    assert not model.training
    assert type(model(**zoo.batch()).logits) is torch.Tensor


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_its_own_weights(duplicate):
    model, x = torch.nn.Linear(4, 4), torch.randn(3, 4)
    other = duplicate(ca.compile(model))
    expected = model(x)
    torch.nn.init.zeros_(model.weight)
    torch.testing.assert_close(other(x), expected)


def test_gradients_are_released_layer_by_layer():
    model, events = zoo.language_model(num_hidden_layers=3), []
    for i, layer in enumerate(model.model.layers):
        layer.mlp.down_proj.weight.register_post_accumulate_grad_hook(
            lambda _, i=i: events.append(i)
        )
    loss = ca.compile(model)(**zoo.batch()).loss
    backward = Bound.backward
    with mock.patch.object(Bound, "backward", lambda *a: events.append("region") or backward(*a)):
        loss.backward()
    assert events == ["region", 2, "region", 1, "region", 0, "region"]
