"""Small seeded transformers checkpoints, saved as users have them."""

import copy
import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "the", "a", "cat", "dog", "sat", "ran", "on", "mat", "café", "1", "2"]
_TEXT = {"vocab_size": 100, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_SMALL = {**_TEXT, "intermediate_size": 128, "max_position_embeddings": 160, "initializer_range": 0.08}

_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_IMAGE = {**_SMALL, "image_size": 64, "patch_size": 8}
_TOWERS = {"text_config": {**_SMALL, **_TOKENS}, "vision_config": _IMAGE}
_SEQ2SEQ = {
    "vocab_size": 100,
    "d_model": 64,
    "init_std": 0.08,
    "decoder_start_token_id": 1,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 128,
    "decoder_layers": 2,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": 128,
}
# Each architecture's class in transformers, and its config.
ARCHITECTURES = {
    "bert": ("BertForSequenceClassification", _SMALL),
    "roberta": ("RobertaForMaskedLM", _SMALL),
    "distilbert": ("DistilBertForTokenClassification", {**_TEXT, "hidden_dim": 128}),
    "gpt2": ("GPT2LMHeadModel", {**_TEXT, "bos_token_id": 0, "eos_token_id": 0}),
    "llama": ("LlamaForCausalLM", _SMALL),
    "vit": ("ViTForImageClassification", {**_SMALL, "image_size": 64, "patch_size": 8, "num_labels": 10}),
    "resnet": ("ResNetForImageClassification", {"hidden_sizes": [32, 64], "depths": [1, 1], "image_size": 64}),
    "convnext": (
        "ConvNextForImageClassification",
        {"hidden_sizes": [32, 64], "depths": [1, 1], "num_stages": 2, "image_size": 64, "layer_scale_init_value": 0.5},
    ),
    "modernbert": ("ModernBertForMaskedLM", {**_SMALL, **_TOKENS, "cls_token_id": 1, "sep_token_id": 2}),
    "deberta-v2": (
        "DebertaV2ForSequenceClassification",
        {**_SMALL, "relative_attention": True, "position_buckets": 32, "pos_att_type": ["p2c", "c2p"]},
    ),
    "mpnet": ("MPNetModel", _SMALL),
    "electra": ("ElectraForQuestionAnswering", _SMALL),
    "qwen3": ("Qwen3ForCausalLM", {**_SMALL, "num_key_value_heads": 1, "head_dim": 32}),
    "t5": ("T5ForConditionalGeneration", {**_TEXT, "d_kv": 32, "d_ff": 128, "num_decoder_layers": 2}),
    "whisper": ("WhisperForConditionalGeneration", {**_SEQ2SEQ, **_TOKENS, "max_source_positions": 50}),
    "clip": ("CLIPModel", {**_TOWERS, "projection_dim": 32}),
    "siglip": ("SiglipModel", _TOWERS),
    "swin": (
        "SwinForImageClassification",
        {"embed_dim": 32, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4, "image_size": 64},
    ),
    "segformer": (
        "SegformerForSemanticSegmentation",
        {"hidden_sizes": [32] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4, "image_size": 64},
    ),
    "dinov2": ("Dinov2Model", {**_IMAGE, "mlp_ratio": 2}),
    "wav2vec2": (
        "Wav2Vec2ForCTC",
        {
            **_SMALL,
            "conv_dim": [32] * 3,
            "conv_kernel": [10, 8, 8],
            "conv_stride": [5, 8, 8],
            "num_conv_pos_embeddings": 16,
        },
    ),
}
# Those with a head, or a pairing of parts, that no model above has.
OTHER_KINDS = {
    "bart": ("BartForConditionalGeneration", {**_SEQ2SEQ, "max_position_embeddings": 160}),
    "yolos": ("YolosForObjectDetection", {**_IMAGE, "image_size": [64, 64], "num_detection_tokens": 5}),
    "llava": (
        "LlavaForConditionalGeneration",
        {"text_config": {**_SMALL, "model_type": "llama"}, "vision_config": _IMAGE, "image_token_index": 99},
    ),
    "captioner": (
        "VisionEncoderDecoderModel",
        {
            "encoder": {**_IMAGE, "model_type": "vit"},
            "decoder": {**_TEXT, **_TOKENS, "model_type": "gpt2", "add_cross_attention": True},
        },
    ),
}


def save(folder, architecture="bert", model_class=None, dtype=torch.float32, **config):
    """Save a seeded model into the folder, and return its path. `model_class` gives it another head."""
    class_name, options = (ARCHITECTURES | OTHER_KINDS)[architecture]
    kind = getattr(transformers, model_class or class_name)
    torch.manual_seed(1)
    model = kind(kind.config_class(**copy.deepcopy(options | config)))
    # transformers starts biases at 0, where a rewrite that lost one would not show.
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.data.normal_(0, 0.05)
    model.to(dtype).save_pretrained(folder)
    if architecture == "whisper":
        transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
    return Path(folder)


def tokenizer():
    """Return a BERT-style tokenizer that knows only `WORDS`."""
    made = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    made.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return made


def add_tokenizer(folder):
    """Save `tokenizer()` into a checkpoint's folder."""
    names = ["input_ids", "token_type_ids", "attention_mask"]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer(), pad_token="[PAD]", unk_token="[UNK]", model_input_names=names
    ).save_pretrained(folder)


def add_pooling(folder, flag):
    """Make a checkpoint a sentence encoder that pools as `flag` says, and then normalizes."""
    steps = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in steps.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({flag: True}))
