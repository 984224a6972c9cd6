"""A Hugging Face language model, built from its config alone."""

from __future__ import annotations

import importlib.util
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from coda_algebra.cli import console, files
from coda_algebra.cli.errors import InputError, suggestion
from coda_algebra.cli.settings import BUILT_IN, Settings

MAX_LAYERS = 1000
_HEADS = {
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
}


def load(settings: Settings, device: str) -> tuple[nn.Module, dict[str, Tensor], int]:
    """The model with random weights, a batch for it, and its number of layers."""
    path, home = _located(settings)
    entries = _json(path)
    _require_few_layers(entries | settings.values)
    config = _config(entries, path, home, settings)
    text = config.get_text_config()
    config.use_cache = text.use_cache = False
    batch = settings.sequences(getattr(text, "max_position_embeddings", None))
    options = {
        "dtype": getattr(torch, settings.dtype),
        "trust_remote_code": settings.trust_remote_code,
    }
    head, config = _with_head(config, settings)
    try:
        with torch.device(device):
            model = head.from_config(config, **options)
    except KeyError as error:  # transformers looks a value up, such as an activation's name
        keys = [key for key, x in vars(text).items() if x in error.args] or ["a setting"]
        raise InputError(f"{path}: {keys[0]} is {error}, which the model does not know") from None
    ids = torch.randint(text.vocab_size, (batch, settings.tokens // batch), device=device)
    inputs = {"input_ids": ids}
    if settings.training:
        inputs["labels"] = ids.clone()
    elif getattr(config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = ids.clone()
    return model, inputs, getattr(text, "num_hidden_layers", 0)


def _located(settings: Settings) -> tuple[Path, str]:
    """The config file, and the folder or repository that holds the model's own code."""
    name, path = settings.target, settings.path
    if path.is_dir():
        return path / "config.json", str(path)
    if path.exists() or name.endswith(".json") or name.startswith((".", "/", "~")):
        return path, str(path.parent)
    _require_transformers(name)
    from huggingface_hub import hf_hub_download

    console.progress(f"fetching the config of {name}")
    try:
        return Path(hf_hub_download(name, "config.json")), name
    except Exception as error:
        raise InputError(
            f"{name!r} is no file, no built-in block ({', '.join(BUILT_IN)}), and no model that "
            f"can be fetched ({type(error).__name__}){suggestion(name, BUILT_IN)}"
        ) from None


def _require_transformers(name: str) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise InputError(
            f"{name!r} is no built-in block ({', '.join(BUILT_IN)}), and Hugging Face models "
            "need transformers, the `hf` extra: pip install 'transformers>=5'"
        )


def _json(path: Path) -> dict[str, Any]:
    try:
        entries = json.loads(files.read(path))
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(entries, dict) or not isinstance(entries.get("model_type"), str):
        raise InputError(f'{path} names no "model_type", so it is not a model\'s config')
    return entries


def _require_few_layers(entries: dict[str, Any]) -> None:
    """Checked first, since even a config object makes lists with an item for each layer."""
    for key, value in entries.items():
        if isinstance(value, dict):
            _require_few_layers(value)
        elif key.endswith(("_layer", "_layers")) and isinstance(value, int) and value > MAX_LAYERS:
            raise InputError(f"{key} asks for {value} layers, and the limit is {MAX_LAYERS}")


def _config(entries: dict[str, Any], path: Path, home: str, settings: Settings) -> Any:
    _require_transformers(settings.target)
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    kind, known = entries["model_type"], transformers.CONFIG_MAPPING
    remote = (entries.get("auto_map") or {}).get("AutoConfig")
    if remote and settings.trust_remote_code:
        factory: Any = get_class_from_dynamic_module(remote, home)
    elif kind in known:
        factory = known[kind]
    elif remote:
        raise InputError(
            f"the model type {kind!r} brings its own code ({remote}). "
            "If you have read it and want to run it, add --trust-remote-code"
        )
    else:
        raise InputError(
            f"{path} has the model type {kind!r}, which transformers {transformers.__version__} "
            f"does not know{suggestion(kind, known.keys())}"
        )
    config = _checked(factory, entries, str(path))
    changes = {factory.attribute_map.get(key, key): x for key, x in settings.values.items()}
    if unknown := [key for key in changes if not hasattr(config, key)]:
        hint = suggestion(unknown[0], vars(config))
        raise InputError(f"the config has no key {unknown[0]!r}{hint}")
    if changes:
        config = _checked(
            factory, _with_layers(entries, config, changes) | changes, f"{path} with --set"
        )
    config.name_or_path = home
    return config


def _checked(factory: Any, entries: dict[str, Any], source: str) -> Any:
    """transformers validates a config as it makes it, and gives the fault as the error's cause."""
    from huggingface_hub.errors import StrictDataclassError

    try:
        return factory.from_dict(dict(entries))
    except StrictDataclassError as error:
        raise InputError(f"{source}: {error.__cause__ or error}") from None


def _with_layers(entries: dict[str, Any], config: Any, changes: dict[str, Any]) -> dict[str, Any]:
    """With fewer layers, the lists that have an item for each are cut to match."""
    key = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    old, new = getattr(config, key, None), changes.get(key)
    per_layer = {k: x for k, x in entries.items() if "layer" in k and isinstance(x, list)}
    return entries | {k: x[:new] for k, x in per_layer.items() if len(x) == old}


def _with_head(config: Any, settings: Settings) -> tuple[Any, Any]:
    """The class that adds a language-model head, and its config. A named architecture wins."""
    import transformers

    own = [name for name in _HEADS if name in (getattr(config, "auto_map", None) or {})]
    if own and settings.trust_remote_code:
        return getattr(transformers, own[0]), config
    # Of a model that also takes images, the language model alone is wanted.
    text = config.get_text_config(decoder=None if config.is_encoder_decoder else True)
    mappings = {name: getattr(transformers, mapping) for name, mapping in _HEADS.items()}
    for part in (text, config):
        fits = {name: x[type(part)].__name__ for name, x in mappings.items() if type(part) in x}
        named = [name for name in fits if fits[name] in (config.architectures or ())]
        if candidates := named or list(fits):
            return getattr(transformers, candidates[0]), part
    raise InputError(
        f"the model type {config.model_type!r} is not a language model. "
        "Build it and its inputs in a Python file, and give file.py:name"
    )
