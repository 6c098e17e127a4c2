"""A one-layer model that writes random letters. It is made without torch, which takes seconds to import."""

import json
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_WIDTH = 16
_START, _END = "<|im_start|>", "<|im_end|>"
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_model(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    ids = {token: id for id, token in enumerate([_START, _END, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = Tokenizer(models.BPE(ids, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_START, _END])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END, "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    matrices = [*(f"self_attn.{one}" for one in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    rows = {f"model.layers.0.{name}_proj": _WIDTH for name in matrices}
    rows |= dict.fromkeys(["model.embed_tokens", "lm_head"], len(ids))
    chance = np.random.default_rng(0)
    weights = {name: chance.normal(0, 0.05, (count, _WIDTH)) for name, count in rows.items()}
    norms = ["model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm", "model.norm"]
    weights |= {name: np.ones(_WIDTH) for name in norms}
    # A constant in the residual stream, which favours letters over all other tokens.
    weights["model.embed_tokens"][:, 0] = 5
    weights["lm_head"][[ids[letter] for letter in string.ascii_lowercase], 0] = 8
    tensors = {f"{name}.weight": one.astype(np.float32) for name, one in weights.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": len(ids),
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "bos_token_id": ids[_START],
        "eos_token_id": ids[_END],
    }
    (folder / "config.json").write_text(json.dumps(config))
