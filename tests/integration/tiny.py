"""A real transformers processor and model, tiny and made here, so that no model hub is needed."""

import tokenizers
import torch
import transformers

from oxe_loader import ActionTokenizer, TransformersProcessor

SIZE = 24
WORDS = ["<unk>", "<pad>", "</s>", "<image>", "do", "task", "\ufffd", *map(str, range(293))]


def tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"unk_token": "<unk>", "pad_token": "<pad>", "eos_token": "</s>"}
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    made.model_input_names = ["input_ids", "attention_mask"]
    made.add_tokens(["<image>"], special_tokens=True)
    return made


def image_processor():
    return transformers.CLIPImageProcessor(size={"shortest_edge": SIZE}, crop_size={"height": SIZE, "width": SIZE})


def llava_processor():
    strategy = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return transformers.LlavaProcessor(image_processor(), tokenizer(), patch_size=12, **strategy)


def vla_processor(**options):
    processor = llava_processor()
    return TransformersProcessor(processor, action_tokenizer=ActionTokenizer(processor.tokenizer), **options)


def llava():
    torch.manual_seed(0)
    small = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=SIZE, patch_size=12, **small),
        text_config=transformers.LlamaConfig(vocab_size=len(WORDS), use_cache=False, **small),
        image_token_index=WORDS.index("<image>"),
        image_seq_length=4,
        vision_feature_layer=-1,
    )
    return transformers.LlavaForConditionalGeneration(config)
