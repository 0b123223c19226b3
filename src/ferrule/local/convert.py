"""Convert a Granite or SmolLM2 checkpoint from safetensors to GGUF, one tensor at a time."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from ferrule.errors import UsageError

METADATA_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")

# (model_type, pre-tokenizer steps) -> llama.cpp's name for that pre-tokenizer.
_PRE_TOKENIZERS = frozendict(
    {("llama", ("Digits", "ByteLevel")): "smollm", ("granite", ("ByteLevel",)): "refact"}
)
_CONFIG_KEYS = frozendict(
    block_count="num_hidden_layers",
    context_length="max_position_embeddings",
    embedding_length="hidden_size",
    feed_forward_length="intermediate_size",
    head_count="num_attention_heads",
    head_count_kv="num_key_value_heads",
    layer_norm_rms_eps="rms_norm_eps",
    rope_freq_base="rope_theta",
    vocab_size="vocab_size",
    bos_token_id="bos_token_id",
    eos_token_id="eos_token_id",
)
_GRANITE_CONFIG_KEYS = frozendict(
    attention_scale="attention_multiplier",
    embedding_scale="embedding_multiplier",
    residual_scale="residual_multiplier",
    logit_scale="logits_scaling",
)
_DTYPES = frozendict(BF16="<u2", F16="<f2", F32="<f4")
# These are a small part of the weights and lose the most accuracy at 4 bits.
_ALWAYS_8_BIT = ("embed_tokens.weight", "lm_head.weight", "k_proj.weight", "v_proj.weight")


def check_convertible(directory: Path, repository: str) -> None:
    """Raise `UsageError` unless the metadata in `directory` describes a supported model."""
    config, tokenizer, tokenizer_config = _read_metadata(directory)
    if (
        not _get_pre_tokenizer(config, tokenizer)
        or config.get("rope_scaling")
        or not tokenizer_config.get("chat_template")
    ):
        raise create_unsupported_error(repository)


def create_unsupported_error(repository: str) -> UsageError:
    return UsageError(
        f"{repository} has no single-file GGUF model, and only Granite 3 and SmolLM2 chat "
        "checkpoints can be converted. Use a GGUF repository (its name often ends in -GGUF) or "
        "local:PATH.gguf."
    )


def convert_checkpoint(directory: Path, shards: Sequence[Path], output_path: Path) -> None:
    """Write a GGUF file: Granite at 4 bits, for speed, and the smaller SmolLM2 at 8 bits."""
    config, tokenizer, tokenizer_config = _read_metadata(directory)
    is_granite = config["model_type"] == "granite"
    writer = gguf.GGUFWriter(output_path, config["model_type"])
    for field, key in (_CONFIG_KEYS | (_GRANITE_CONFIG_KEYS if is_granite else {})).items():
        getattr(writer, f"add_{field}")(config[key])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_file_type(gguf.LlamaFileType["MOSTLY_Q4_0" if is_granite else "MOSTLY_Q8_0"])
    writer.add_chat_template(tokenizer_config["chat_template"])
    writer.add_tokenizer_pre(_get_pre_tokenizer(config, tokenizer))
    _add_vocabulary(writer, tokenizer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = [tensor for shard in shards for tensor in _map_tensors(shard)]
    for name, data in tensors:
        quantization = _select_quantization(name, data, is_granite)
        block_length, block_bytes = gguf.GGML_QUANT_SIZES[quantization]
        writer.add_tensor_info(
            str(names.get_name(name, try_suffixes=(".weight",))),
            data.shape,
            np.dtype(np.float32),
            data.size // block_length * block_bytes,
            quantization,
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, data in tensors:
            values = _to_float32(data)
            if name.endswith("q_proj.weight"):
                values = _permute_rotary_rows(values, config["num_attention_heads"])
            elif name.endswith("k_proj.weight"):
                values = _permute_rotary_rows(values, config["num_key_value_heads"])
            quantization = _select_quantization(name, data, is_granite)
            writer.write_tensor_data(gguf.quantize(values, quantization))
    finally:
        writer.close()


def _read_metadata(directory: Path) -> list[Any]:
    return [json.loads((directory / name).read_bytes()) for name in METADATA_FILES]


def _get_pre_tokenizer(config: dict[str, Any], tokenizer: dict[str, Any]) -> str:
    """Return llama.cpp's name for the pre-tokenizer, or "" if the model is not supported."""
    pre_tokenizer = tokenizer.get("pre_tokenizer") or {}
    steps = tuple(step.get("type") for step in pre_tokenizer.get("pretokenizers", [pre_tokenizer]))
    return _PRE_TOKENIZERS.get((config.get("model_type", ""), steps), "")


def _add_vocabulary(writer: gguf.GGUFWriter, tokenizer: dict[str, Any]) -> None:
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_add_bos_token(False)
    writer.add_token_list(tokens)
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in tokens]
    )


def _map_tensors(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the name and memory-mapped data of each tensor in a safetensors file."""
    data = np.memmap(path, mode="r")
    header_end = 8 + int.from_bytes(data[:8].tobytes(), "little")
    for name, entry in json.loads(data[8:header_end].tobytes()).items():
        if name != "__metadata__":
            start, end = (header_end + offset for offset in entry["data_offsets"])
            yield name, data[start:end].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])


def _to_float32(data: Any) -> Any:
    # NumPy has no bfloat16, which is the upper half of a float32.
    widened = data.astype(np.uint32) << 16 if data.dtype == np.uint16 else data.astype(np.float32)
    return np.asarray(widened).view(np.float32)


def _select_quantization(name: str, data: Any, use_4_bits: bool) -> GGMLQuantizationType:
    if data.ndim != 2:
        return GGMLQuantizationType.F32
    if use_4_bits and not name.endswith(_ALWAYS_8_BIT):
        return GGMLQuantizationType.Q4_0
    return GGMLQuantizationType.Q8_0


def _permute_rotary_rows(weights: Any, head_count: int) -> Any:
    """Interleave the halves of each head: llama.cpp's rotary embedding pairs adjacent rows."""
    halves = weights.reshape(head_count, 2, -1, weights.shape[1])
    return halves.swapaxes(1, 2).reshape(weights.shape)
