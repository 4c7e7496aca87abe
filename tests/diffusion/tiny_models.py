"""Random models of the real classes, saved as the Hub has them."""

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ["<pad>", "</s>", "<unk>", "make", "it", "red", "blue", "very"]
_T5 = {"vocab_size": 8, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}


def tokenizer(length):
    words = Tokenizer(models.WordLevel({w: n for n, w in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="</s>", model_max_length=length
    )


def save_flux(folder):
    torch.manual_seed(0)
    clip = transformers.CLIPTextConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
        num_attention_heads=2, pad_token_id=0, bos_token_id=2, eos_token_id=1,
    )  # fmt: skip
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4, up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[4] * 4, latent_channels=4, norm_num_groups=2, scaling_factor=0.36,
        shift_factor=0.12,
    )  # fmt: skip
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, attention_head_dim=12,
        num_attention_heads=1, joint_attention_dim=16, pooled_projection_dim=8,
        guidance_embeds=True, axes_dims_rope=(4, 4, 4),
    )  # fmt: skip
    diffusers.FluxKontextPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=vae,
        text_encoder=transformers.CLIPTextModel(clip),
        tokenizer=tokenizer(77),
        text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**_T5)),
        tokenizer_2=tokenizer(512),
        transformer=transformer,
    ).save_pretrained(folder)
    return folder


def save_wan(folder):
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKLWan(base_dim=2, dim_mult=[1] * 4, num_res_blocks=1)
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=1, attention_head_dim=12, text_dim=16, freq_dim=16, ffn_dim=16,
        num_layers=1, rope_max_seq_len=32,
    )  # fmt: skip
    diffusers.WanPipeline(
        tokenizer=tokenizer(512),
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**_T5)),
        vae=vae,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        transformer=transformer,
    ).save_pretrained(folder)
    return folder


def save_qwen(folder):
    torch.manual_seed(0)
    marks = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
    marks += ["<|image_pad|>", "<|video_pad|>"]
    words = tokenizer(1024)
    words.add_tokens(marks, special_tokens=True)
    ids = dict(zip(marks, words.convert_tokens_to_ids(marks), strict=True))
    text = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 2}
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [1, 1, 2]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    encoder = transformers.Qwen2_5_VLConfig(
        text_config=text | {"rope_parameters": rope, "eos_token_id": 1},
        vision_config=vision | {"out_hidden_size": 16},
        image_token_id=ids["<|image_pad|>"], video_token_id=ids["<|video_pad|>"],
        vision_start_token_id=ids["<|vision_start|>"], vision_end_token_id=ids["<|vision_end|>"],
    )  # fmt: skip
    transformer = diffusers.QwenImageTransformer2DModel(
        num_layers=1, attention_head_dim=12, num_attention_heads=1, joint_attention_dim=16,
        axes_dims_rope=(4, 4, 4),
    )  # fmt: skip
    diffusers.QwenImageEditPlusPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=diffusers.AutoencoderKLQwenImage(base_dim=2, dim_mult=[1] * 4, num_res_blocks=1),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(encoder),
        tokenizer=words,
        processor=transformers.Qwen2VLProcessor(
            transformers.Qwen2VLImageProcessor(), words, transformers.Qwen2VLVideoProcessor()
        ),
        transformer=transformer,
    ).save_pretrained(folder)
    return folder
