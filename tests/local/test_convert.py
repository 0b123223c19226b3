import json

import gguf
import numpy as np
import pytest

from ferrule import UsageError
from ferrule.local.convert import check_convertible, convert_checkpoint

CONFIG = {
    "model_type": "granite",
    "num_hidden_layers": 1,
    "max_position_embeddings": 128,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e7,
    "vocab_size": 3,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "attention_multiplier": 0.25,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 8.0,
}
TOKENIZER = {
    "pre_tokenizer": {"type": "ByteLevel"},
    "added_tokens": [{"id": 0, "content": "<|end|>"}],
    "model": {"vocab": {"a": 1, "aa": 2}, "merges": [["a", "a"]]},
}


def write_metadata(directory, **config):
    files = {
        "config.json": CONFIG | config,
        "tokenizer.json": TOKENIZER,
        "tokenizer_config.json": {"chat_template": "{{ messages }}"},
    }
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))


def write_shard(path, name, row_count):
    """Write one bfloat16 tensor in which every value is its row's index."""
    values = np.repeat(np.arange(row_count, dtype=np.float32), 32)
    data = (values.view(np.uint32) >> 16).astype("<u2").tobytes()
    entry = {"dtype": "BF16", "shape": [row_count, 32], "data_offsets": [0, len(data)]}
    header = json.dumps({name: entry}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
    return path


def test_a_sharded_granite_checkpoint_keeps_its_scales_and_permutes_by_head(tmp_path):
    write_metadata(tmp_path)
    shards = [
        write_shard(tmp_path / "1", "model.layers.0.self_attn.k_proj.weight", 8),
        write_shard(tmp_path / "2", "model.layers.0.mlp.up_proj.weight", 4),
    ]

    check_convertible(tmp_path, "a/b")
    convert_checkpoint(tmp_path, shards, tmp_path / "model.gguf")

    reader = gguf.GGUFReader(tmp_path / "model.gguf")
    expected_fields = {
        "granite.attention.scale": 0.25,
        "granite.embedding_scale": 12,
        "granite.residual_scale": 0.5,
        "granite.logit_scale": 8,
        "granite.rope.dimension_count": 4,
        "tokenizer.ggml.pre": "refact",
        "tokenizer.ggml.tokens": ["<|end|>", "a", "aa"],
    }
    assert {name: reader.fields[name].contents() for name in expected_fields} == expected_fields
    assert {
        tensor.name: (
            tensor.tensor_type.name,
            gguf.dequantize(tensor.data, tensor.tensor_type)[:, 0].round().tolist(),
        )
        for tensor in reader.tensors
    } == {
        "blk.0.attn_k.weight": ("Q8_0", [0, 2, 1, 3, 4, 6, 5, 7]),
        "blk.0.ffn_up.weight": ("Q4_0", [0, 1, 2, 3]),
    }


@pytest.mark.parametrize(
    "config", [{"model_type": "llama"}, {"model_type": "qwen2"}, {"rope_scaling": {"factor": 2}}]
)
def test_an_unsupported_checkpoint_is_rejected(tmp_path, config):
    write_metadata(tmp_path, **config)

    with pytest.raises(UsageError, match="a/b has no single-file GGUF"):
        check_convertible(tmp_path, "a/b")
