"""Tiny transformers models with random weights, each with inputs for which it computes its own loss."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from torch.utils.data import DataLoader, default_collate

from tests.recipes.script import images, integers, normal, sentences, update


class Architecture(NamedTuple):
    model: str
    inputs: Callable  # gives a dict of columns for a number of samples
    config: dict
    refused: bool = False  # whether samples meet


def masked(labels, keep):
    return labels.masked_fill(~keep, -100)


def text(count):
    tokens = sentences(count)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def next_tokens(count):
    return text(count) | {"labels": masked(sentences(count), sentences(count) != 0)}


def hidden_tokens(count):
    tokens = sentences(count)
    hidden = (tokens != 0) & ((integers(3, count, 8) == 0) | (torch.arange(8) == 1))
    return text(count) | {"input_ids": tokens.masked_fill(hidden, 11), "labels": masked(tokens, hidden)}


def sentence_pairs(count):
    return hidden_tokens(count) | {"next_sentence_label": integers(2, count)}


def replaced_tokens(count):
    return text(count) | {"labels": integers(2, count, 8)}


def tags(count):
    return text(count) | {"labels": masked(integers(2, count, 8), sentences(count) != 0)}


def answers(count):
    """An answer that ends beyond the text is ignored."""
    ends = torch.where(torch.arange(count) % 4 == 1, 20, 2)
    return text(count) | {"start_positions": integers(3, count), "end_positions": ends}


def targets(count):
    tokens = sentences(count, 5, seed=4)
    return {"labels": masked(tokens, tokens != 0)}


def translations(count):
    return text(count) | targets(count)


def pixels(count):
    return {"pixel_values": images(count, 3, 16)}


def classes(count):
    return pixels(count) | {"labels": integers(2, count)}


def several_classes(count):
    return pixels(count) | {"labels": integers(2, count, 2).double()}


def shuffled_patches(count):
    return pixels(count) | {"noise": normal(count, 16, seed=5)}


def hidden_patches(count):
    return pixels(count) | {"bool_masked_pos": integers(2, count, 16).bool()}


def segments(count):
    labels = integers(3, count, 16, 16)
    return pixels(count) | {"labels": labels.masked_fill(labels == 2, 255)}


def objects(count):
    boxes, labels = 0.2 + 0.4 * normal(count, 2, 4).sigmoid(), integers(2, count, 2)
    sizes = [(index + 1) % 3 for index in range(count)]
    return pixels(count) | {
        "labels": [{"boxes": boxes[i, :n], "class_labels": labels[i, :n]} for i, n in enumerate(sizes)]
    }


def spectrograms(count):
    return {"input_features": normal(count, 4, 10)} | targets(count)


def waves(count):
    heard = torch.arange(64) < 48 + integers(17, count, 1)
    return {"input_values": normal(count, 64) * heard, "attention_mask": heard.long()} | targets(count)


def captions(count):
    return pixels(count) | text(count)


def conversations(count):
    """Four tokens stand for the image."""
    tokens = torch.cat([torch.full((count, 4), 11), sentences(count)], 1)
    labels = masked(tokens, (tokens != 0) & (tokens != 11))
    return pixels(count) | {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


TOKENS = {"vocab_size": 12, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODER = TOKENS | LAYERS | {"max_position_embeddings": 16}
DECODER = ENCODER | {"num_key_value_heads": 1, "head_dim": 8}
ROUTED = DECODER | {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
VISION = LAYERS | {"image_size": 16, "patch_size": 4}
T5 = TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 20, "num_layers": 2, "num_heads": 2}
T5 |= {"decoder_start_token_id": 0}
BOTH_SIDES = {"d_model": 16} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 20}.items()
}
RESNET = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"}
TWO_TOWERS = {"text_config": ENCODER, "vision_config": VISION}
MAE = (
    VISION
    | {f"decoder_{key}": value for key, value in LAYERS.items()}
    | {"norm_pix_loss": True, "layer_norm_eps": 1e-3}
)
SWIN = {"image_size": 16, "patch_size": 4, "embed_dim": 8, "depths": [1, 1], "num_heads": [2, 2]}
SWIN |= {"window_size": 2, "encoder_stride": 8}
SEGFORMER = {"num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 8]}
SEGFORMER |= {"patch_sizes": [3, 3], "strides": [2, 2], "num_attention_heads": [1, 2], "mlp_ratios": [1, 1]}
SEGFORMER |= {"decoder_hidden_size": 8}
WHISPER = TOKENS | BOTH_SIDES | {"num_mel_bins": 4, "max_source_positions": 5, "decoder_start_token_id": 1}
WAV2VEC2 = TOKENS | LAYERS | {"conv_dim": [4, 4], "conv_stride": [2, 2], "conv_kernel": [4, 2]}
WAV2VEC2 |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0}
DETR = BOTH_SIDES | {"num_queries": 5, "backbone_config": RESNET | {"model_type": "resnet"}}
LLAVA = {
    "text_config": DECODER | {"model_type": "llama"},
    "vision_config": VISION | {"model_type": "clip_vision_model", "patch_size": 8},
    "image_token_index": 11,
    "image_seq_length": 4,
}
SWITCH = T5 | {"num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
SWITCH |= {"num_experts": 4, "router_jitter_noise": 0.0, "router_aux_loss_coef": 0.5}

GPT_OSS = ROUTED | {"num_local_experts": 4, "max_position_embeddings": 131072}

ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM", next_tokens, DECODER),
    "gpt2": Architecture("GPT2LMHeadModel", next_tokens, TOKENS | {"n_embd": 16, "n_layer": 2, "n_head": 2}),
    "qwen2": Architecture(
        "Qwen2ForSequenceClassification", lambda count: text(count) | {"labels": integers(2, count)}, DECODER
    ),
    "gemma2": Architecture("Gemma2ForCausalLM", next_tokens, DECODER | {"sliding_window": 6}),
    "bert": Architecture("BertForPreTraining", sentence_pairs, ENCODER),
    "roberta": Architecture("RobertaForMaskedLM", hidden_tokens, ENCODER),
    "distilbert": Architecture(
        "DistilBertForQuestionAnswering",
        answers,
        TOKENS | {"dim": 16, "hidden_dim": 20, "n_layers": 2, "n_heads": 2},
    ),
    "deberta_v2": Architecture("DebertaV2ForTokenClassification", tags, ENCODER),
    "electra": Architecture("ElectraForPreTraining", replaced_tokens, ENCODER | {"embedding_size": 8}),
    "t5": Architecture("T5ForConditionalGeneration", translations, T5),
    "bart": Architecture("BartForConditionalGeneration", translations, TOKENS | BOTH_SIDES),
    "vit": Architecture("ViTForImageClassification", classes, VISION),
    "vit_mae": Architecture("ViTMAEForPreTraining", shuffled_patches, MAE),
    "swin": Architecture("SwinForMaskedImageModeling", hidden_patches, SWIN),
    "convnext": Architecture(
        "ConvNextForImageClassification",
        several_classes,
        {"num_stages": 2, "hidden_sizes": [4, 8], "depths": [1, 1]},
    ),
    "resnet": Architecture("ResNetForImageClassification", classes, RESNET),
    "segformer": Architecture("SegformerForSemanticSegmentation", segments, SEGFORMER),
    "detr": Architecture("DetrForObjectDetection", objects, DETR),
    "yolos": Architecture(
        "YolosForObjectDetection", objects, VISION | {"image_size": [16, 16], "num_detection_tokens": 5}
    ),
    "whisper": Architecture("WhisperForConditionalGeneration", spectrograms, WHISPER),
    "wav2vec2": Architecture("Wav2Vec2ForCTC", waves, WAV2VEC2 | {"ctc_loss_reduction": "mean"}),
    "clip": Architecture("CLIPModel", captions, TWO_TOWERS | {"projection_dim": 8}, refused=True),
    "siglip": Architecture("SiglipModel", captions, TWO_TOWERS, refused=True),
    "llava": Architecture("LlavaForConditionalGeneration", conversations, LLAVA),
    "mixtral": Architecture("MixtralForCausalLM", next_tokens, ROUTED | {"num_local_experts": 4}),
    "qwen3_moe": Architecture(
        "Qwen3MoeForCausalLM", next_tokens, ROUTED | {"num_experts": 4, "moe_intermediate_size": 10}
    ),
    "olmoe": Architecture("OlmoeForCausalLM", next_tokens, ROUTED | {"num_experts": 4}),
    "gpt_oss": Architecture("GptOssForCausalLM", next_tokens, GPT_OSS),
    "switch": Architecture("SwitchTransformersForConditionalGeneration", translations, SWITCH),
    "mamba": Architecture(
        "MambaForCausalLM", next_tokens, TOKENS | {"hidden_size": 16, "state_size": 4, "num_hidden_layers": 1}
    ),
}
OPTIONS = {
    "clip": {"return_loss": True},
    "siglip": {"return_loss": True},
    "switch": {"output_router_logits": True},
}


def without_draws(config):
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            without_draws(value)
        elif "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    return config


def build(name):
    architecture = ARCHITECTURES[name]
    model_class = getattr(transformers, architecture.model)
    # The grouped kernels for experts take no float64.
    config = model_class.config_class(**copy.deepcopy(architecture.config), experts_implementation="eager")
    return model_class(without_draws(config)).double().train()


def collate(samples):
    """The objects in an image stay a list, since their number varies."""
    columns = {key: [sample[key] for sample in samples] for key in samples[0]}
    return {
        key: rows if isinstance(rows[0], dict) else default_collate(rows) for key, rows in columns.items()
    }


def train(name, run, count, batch_size):
    model, columns = build(name), ARCHITECTURES[name].inputs(count)
    data = [{key: column[index] for key, column in columns.items()} for index in range(count)]
    model, optimizer, loader = run.prepare(
        model, torch.optim.SGD(model.parameters(), 0.02), DataLoader(data, batch_size, collate_fn=collate)
    )
    printed = []
    for batch in loader:
        printed += update(run, optimizer, model(**batch, **OPTIONS.get(name, {})).loss)
    return [model], printed
