"""What a pretrained model's configuration may contain.

A configuration comes from a server, or from the pretrained.json of a folder, and neither is
trusted. The libraries let one name a file to read, a model or a GPU kernel to download, or code to
import. So a library gets only what is listed here as known to do none of that. Anything that a
later version of a library adds stays out until it is listed.
"""

import dataclasses
import inspect
import json
import re
from typing import Any

from torch import nn

from ..errors import InputError
from ..text import sanitize
from .specs import PretrainedSpec, import_library

# The only strings that a configuration may have, such as "gelu". A path to another folder, a name
# on the Hub and a Python module all need a slash or a dot.
WORD = re.compile(r"[\w|+-]{0,100}", re.ASCII)

# The kinds of model in transformers whose code builds its layers from numbers and words alone.
# Before adding one, check that it reads no file, loads no kernel, and builds no other model by
# name. timm_wrapper, layoutlmv2, gpt_neo, mra and yoso each do one of these.
IMAGE_MODEL_TYPES = """
    beit bit clip convnext convnextv2 cvt data2vec-vision deit dinat dinov2
    dinov2_with_registers donut-swin efficientnet focalnet hgnet_v2 hiera ijepa imagegpt levit
    metaclip_2 mobilenet_v1 mobilenet_v2 mobilevit mobilevitv2 perceiver poolformer pp_lcnet pvt
    pvt_v2 regnet resnet segformer siglip siglip2 swiftformer swin swinv2 textnet vit vit_msn
"""
TEXT_MODEL_TYPES = """
    albert apertus arcee axk1 axk2 beam bert big_bird biogpt bloom bros camembert canine
    convbert data2vec-text deberta deberta-v2 deepseek_v3 diffllama distilbert electra ernie esm
    esmc eurobert exaone4 falcon flaubert fnet funnel gemma gemma2 glm glm4 gpt-sw3 gpt2
    gpt_bigcode gpt_neox gpt_oss gte helium ibert jina_embeddings_v3 layoutlm layoutlmv3
    lilt llama longformer luke markuplm megatron-bert minimax ministral ministral3 mistral
    mistral4 mixtral mobilebert modernbert mpnet mpt mt5 nemotron nomic_bert nystromformer
    openai_privacy_filter persimmon phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe rembert roberta
    roberta-prelayernorm roc_bert roformer seed_oss smollm3 squeezebert stablelm starcoder2 t5
    t5gemma ultrabert umt5 xlm xlm-roberta xlm-roberta-xl xlnet xmod
"""
# Further causal language models, which transformers does not also build as classifiers of tokens.
LANGUAGE_MODEL_TYPES = " cohere cohere2 gemma3_text gptj granite olmo olmo2 olmo3 opt"
# The keys that these models read, although their configuration classes do not declare them.
UNDECLARED_KEYS = """
    add_cross_attention asm_cutoffs asm_div_value attention_chunk_size attention_head_size
    attention_windows bos_token_id classifier_dropout cls_dropout conv_act conv_groups
    conv_kernel_size cross_attention_hidden_size decoder_start_token_id embedding_size
    eos_token_id first_k_dense_replace global_attn_every_n_layers global_rope_theta
    gradient_checkpointing head_dim hidden_dropout id2lang image_size is_causal is_decoder
    lang2id layer_types local_rope_theta max_position_embeddings moe_layer_freq n_embed n_layers
    norm_rel_ebd original_max_position_embeddings out_features out_indices pad_token_id
    partial_rotary_factor position_buckets rope_scaling rope_theta rotary_emb_base rotary_pct
    segmentation_indices sep_token_id share_att_key sliding_window sliding_window_pattern
    talking_head tie_word_embeddings token_classification_bias
"""
# The declared keys that say how the original was saved, or that a run sets for itself.
REPLACED_KEYS = ("transformers_version", "dtype", "id2label", "label2id", "problem_type")

# The arguments that timm's models take besides those in the signatures of their layers.
COMMON_TIMM_ARGUMENTS = """
    act_layer bn_eps bn_momentum channel_multiplier depth_multiplier drop_path_rate drop_rate
    exportable global_pool group_size img_size in_chans norm_layer num_classes scriptable
"""
TIMM_WORD_ARGUMENTS = ("global_pool", "act_layer", "norm_layer", "pad_type", "stem_type")

# The image processors of transformers, without "ImageProcessor", that only compute on pixels. Some
# others, such as OneFormer's, download a file as they are built.
IMAGE_PROCESSORS = """
    Beit Bit CLIP ConvNext DeiT Donut EfficientNet ImageGPT Levit MobileNetV1 MobileNetV2 MobileViT
    Perceiver PoolFormer PPLCNet Pvt Segformer Siglip Siglip2 TextNet ViT
"""
PROCESSOR_KEYS = {
    "timm": "crop_mode crop_pct interpolation",
    "torchvision": "interpolation resize_size",
    "transformers": """
        crop_pct crop_size default_to_square do_align_long_axis do_center_crop do_convert_rgb
        do_flip_channel_order do_normalize do_pad do_rescale do_resize do_thumbnail image_mean
        image_processor_type image_std include_top pad_size resample rescale_factor rescale_offset
        resize_short size size_divisor
    """,
}

# The parts of a tokenizer, all of which keep their data inside tokenizer.json.
TOKENIZER_PARTS = """
    BPE BPEDecoder BertNormalizer BertPreTokenizer BertProcessing ByteFallback ByteLevel CTC
    CharDelimiterSplit Digits FixedLength Fuse Lowercase Metaspace NFC NFD NFKC NFKD Nmt
    Precompiled Prepend Punctuation Replace RobertaProcessing Sequence Split Strip StripAccents
    TemplateProcessing UnicodeScripts Unigram Whitespace WhitespaceSplit WordLevel WordPiece
"""
SPECIAL_TOKENS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


def allowed_transformers_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of a transformers configuration that describe the model's layers.

    Other keys, such as `auto_map`, are dropped, since ordinary models on the Hub have many.

    Raises:
        InputError: If the kind of model is not listed, or one of its values is not plain.
    """
    model_type = config.get("model_type")
    if model_type not in (IMAGE_MODEL_TYPES + TEXT_MODEL_TYPES + LANGUAGE_MODEL_TYPES).split():
        raise _not_allowed(f"kind, {model_type},")
    config_classes = import_library("transformers").CONFIG_MAPPING
    if model_type not in config_classes:
        raise InputError(f"The transformers on this machine has no {model_type}. Upgrade it.")
    return {"model_type": model_type} | _layer_settings(config, config_classes[model_type])


def allowed_timm_arguments(architecture: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments for `timm.create_model`, if all of them describe the model's layers."""
    entry_point = import_library("timm.models").model_entrypoint(architecture)
    allowed = set(COMMON_TIMM_ARGUMENTS.split())
    for value in vars(inspect.getmodule(entry_point)).values():
        if _describes_timm_layers(value):
            allowed.update(inspect.signature(value.__init__).parameters)
    for key, value in arguments.items():
        is_word = key in TIMM_WORD_ARGUMENTS and _is_word(value)
        if key not in allowed or not (is_word or _is_numeric(value)):
            raise InputError(
                f"The pretrained model's argument {sanitize(key)} is not a plain one, so it could "
                "name a file, a download or code. Choose another model, or load it in a --task."
            )
    return arguments


def check_architecture_config(base: PretrainedSpec) -> None:
    """Raise InputError if a timm or torchvision model's configuration sets an unexpected key.

    The allowed keys are `architecture` and, for timm, `model_args`. Exporting the model copies the
    configuration into a file that the library reads, so any other key could be unsafe.
    """
    allowed = ["architecture", "model_args"] if base.library == "timm" else ["architecture"]
    for key, value in base.config.items():
        if value and key not in allowed:
            raise _not_allowed(f"setting {key}")


def allowed_processor_settings(base: PretrainedSpec) -> dict[str, Any]:
    """Return the settings of a model's image processor that say how it computes on pixels.

    Raises:
        InputError: If the processor's class is not listed, or one of these values is not plain.
    """
    allowed = PROCESSOR_KEYS[base.library].split()
    settings = {key: value for key, value in base.processor.items() if key in allowed}
    for key, value in settings.items():
        if not _is_plain(value):
            raise _not_allowed(f"image processor's setting {key}")
    if base.library == "transformers":
        image_processor_class(settings.get("image_processor_type"))
    return settings


def image_processor_class(name: object) -> Any:
    """Return the transformers image processor class of this name, if it is on the allow-list.

    Any name that the class has been saved under is accepted.
    """
    match = re.fullmatch(r"(\w+)(ImageProcessor(Fast)?|FeatureExtractor)", str(name))
    if not match or match[1] not in IMAGE_PROCESSORS.split():
        raise _not_allowed(f"image processor, {name},")
    return getattr(import_library("transformers"), f"{match[1]}ImageProcessor")


def load_tokenizer(base: PretrainedSpec) -> Any:
    """Build a text model's tokenizer, if its components are on the allow-list.

    It must also contain its own vocabulary.
    """
    content = json.loads(base.tokenizer)
    if not isinstance(content["model"].get("vocab"), dict | list):
        raise _not_allowed("vocabulary")
    for stage in "normalizer", "pre_tokenizer", "model", "post_processor", "decoder":
        _check_tokenizer_part(content.get(stage))
    return import_library("tokenizers").Tokenizer.from_str(base.tokenizer)


def allowed_special_tokens(base: PretrainedSpec) -> dict[str, str]:
    """Return a tokenizer's standard special tokens, by role.

    They become keyword arguments in transformers, where another name, such as `tokenizer_file`,
    would be a file to read.
    """
    roles = [f"{role}_token" for role in SPECIAL_TOKENS]
    return {role: token for role, token in base.special_tokens.items() if role in roles}


def _is_numeric(value: object) -> bool:
    """Return whether a JSON value is a number, a Boolean, null, or a list of such values."""
    if isinstance(value, list):
        return all(map(_is_numeric, value))
    return isinstance(value, int | float | None)


def _layer_settings(config: dict[str, Any], config_class: Any) -> dict[str, Any]:
    """Filter a transformers configuration down to the keys that `config_class` reads.

    A nested configuration, such as CLIP's `vision_config`, is filtered in the same way. Raises
    InputError if a kept value consists of anything but numbers and words.
    """
    declared = {
        *vars(config_class()),
        *inspect.signature(config_class.__init__).parameters,
        *config_class.attribute_map,
    }
    public = {key for key in declared if not key.startswith("_")}
    allowed = public.union(UNDECLARED_KEYS.split()).difference(REPLACED_KEYS, ["model_type"])
    settings = {}
    for key, value in config.items():
        # Early CLIP models have vision_config_dict beside vision_config.
        nested_class = config_class.sub_configs.get(key.removesuffix("_dict"))
        if nested_class and isinstance(value, dict):
            settings[key] = _layer_settings(value, nested_class)
        elif key in allowed:
            if not _is_plain(value):
                raise _not_allowed(f"setting {key}")
            settings[key] = value
    return settings


def _describes_timm_layers(value: Any) -> bool:
    """Return whether a value is the class of a layer, or a dataclass of a model's dimensions."""
    if not isinstance(value, type):
        return False
    # The dataclasses in timm's private modules say where the weights are.
    has_dimensions = dataclasses.is_dataclass(value) and "._" not in value.__module__
    return has_dimensions or issubclass(value, nn.Module)


def _check_tokenizer_part(part: dict[str, Any] | None) -> None:
    """Raise InputError unless a tokenizer component, and any nested in it, is on the allow-list."""
    if part is None:
        return
    if part.get("type") not in TOKENIZER_PARTS.split():
        raise _not_allowed(f"tokenizer part {part.get('type')}")
    for key in "normalizers", "pretokenizers", "processors", "decoders":
        for inner in part.get(key, ()):
            _check_tokenizer_part(inner)


def _is_plain(value: object) -> bool:
    """Return whether a JSON value consists only of numbers and words."""
    if isinstance(value, dict):
        return all(map(_is_plain, [*value, *value.values()]))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return _is_numeric(value) or _is_word(value)


def _is_word(value: object) -> bool:
    return isinstance(value, str) and bool(WORD.fullmatch(value))


def _not_allowed(what: str) -> InputError:
    return InputError(
        f"The pretrained model's {sanitize(what, 100)} could name a file, a download or code, so "
        "fedloom does not build it. Choose another model, or load it in a --task."
    )
