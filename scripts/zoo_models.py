"""The architectures of zoo.py, with random weights, small but above the sizes from which --fast acts."""

import re

import torch

TEXT = {
    "CausalLM": """gpt2 llama
        mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt_neox gpt_neo gptj opt bloom falcon
        gpt_bigcode starcoder2 olmo olmo2 stablelm cohere granite mixtral qwen2_moe qwen3_moe olmoe mpt codegen xglm
        biogpt openai-gpt ctrl mamba rwkv persimmon nemotron glm helium smollm3 lfm2 recurrent_gemma""",
    "MaskedLM": """bert roberta distilbert albert electra deberta deberta-v2 mpnet mobilebert convbert roformer
        squeezebert modernbert fnet ernie megatron-bert layoutlm nystromformer big_bird esm""",
    "Seq2SeqLM": "t5 mt5 bart mbart marian pegasus m2m_100 blenderbot-small longt5 switch_transformers",
    "ImageClassification": "vit beit dinov2 swin swinv2 convnext convnextv2 resnet regnet poolformer "
    "segformer mobilenet_v2 mobilevit focalnet bit pvt",
}
TIMM = """
    resnet18 resnet10t seresnet18 ecaresnet26t resnext26ts skresnet18 resnest14d resnetblur18 resnetv2_18
    densenet121 dla34 dpn48b efficientnet_b0 tf_efficientnetv2_b0 efficientnet_b0_gn tf_mixnet_s
    efficientnet_cc_b0_4e mobilenetv3_small_050 mobilenetv4_conv_small ghostnet_050 lcnet_050 rexnet_100 regnety_002
    repghostnet_050 repvgg_a0 mobileone_s0 convnext_atto convnextv2_atto inception_next_atto edgenext_xx_small
    nf_regnet_b0 hrnet_w18_small ese_vovnet19b_dw cs3darknet_focus_s hgnetv2_b0 starnet_s050 fasternet_t0
    mambaout_femto poolformer_s12 focalnet_tiny_srf mobilevit_xxs mobilevitv2_050 efficientvit_b0 fastvit_t8
    repvit_m0_9 pvt_v2_b0 xcit_nano_12_p16_224 vit_tiny_patch16_224 deit_tiny_distilled_patch16_224
    eva02_tiny_patch14_224 coat_lite_tiny pit_ti_224 convit_tiny test_vit test_byobnet test_efficientnet_evos
    test_efficientnet_ln test_nfnet test_convnext
"""
VISION = """
    resnet18 squeezenet1_1 shufflenet_v2_x0_5 mobilenet_v2 mobilenet_v3_small mnasnet0_5 googlenet regnet_y_400mf
    efficientnet_b0 swin_t lraspp_mobilenet_v3_large deeplabv3_mobilenet_v3_large raft_small
"""
SUITES = {"text": " ".join(TEXT.values()).split(), "timm": TIMM.split(), "vision": VISION.split()}
SIZES = {
    "hidden_size d_model n_embd dim embed_dim embedding_size word_embed_proj_dim attention_hidden_size lru_width "
    "true_hidden_size intra_bottleneck_size pooler_hidden_size": 64,
    "intermediate_size d_ff n_inner hidden_dim ffn_dim dff encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size": 160,
    "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers": 2,
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads": 4,
    "num_key_value_heads num_experts_per_tok": 2, "head_dim d_kv": 16, "rotary_dim": 8, "vocab_size": 600,
    "num_experts num_local_experts": 4, "pad_token_id decoder_start_token_id": 1, "bos_token_id eos_token_id": 2,
}  # fmt: skip
DROPS = re.compile("drop|jitter")


def transformers_model(name):
    import transformers

    head = next(head for head, names in TEXT.items() if name in names.split())
    kind, images = transformers.CONFIG_MAPPING[name], head == "ImageClassification"
    known = {**vars(kind()), **dict.fromkeys(["decoder_start_token_id"] * (head == "Seq2SeqLM"))}
    options = {key: 0.0 for key, value in known.items() if DROPS.search(key) and type(value) in (int, float)}
    if not images or name in ("vit", "beit", "dinov2"):
        options |= {key: size for keys, size in SIZES.items() for key in keys.split() if key in known}
    elif type(known.get("depths")) in (list, tuple):
        options["depths"] = [min(depth, 1 + ("swin" in name)) for depth in known["depths"]]
    options |= {
        "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
        "recurrent_gemma": {"num_hidden_layers": 3},
        "esm": {"mask_token_id": 3},
        "big_bird": {"attention_type": "original_full"},
        "swin": {"embed_dim": 24, "window_size": 4}, "swinv2": {"embed_dim": 24, "window_size": 4},
        "convnext": {"hidden_sizes": [32, 64, 96, 128]}, "convnextv2": {"hidden_sizes": [32, 64, 96, 128]},
        "resnet": {"hidden_sizes": [128, 256, 256, 256]}, "bit": {"hidden_sizes": [128, 256, 256, 256]},
    }.get(name, {})  # fmt: skip
    if images:
        options["image_size"] = 128
    config = kind(**options)
    config.use_cache = False
    model = getattr(transformers, "AutoModelFor" + head).from_config(config)
    if images:
        batch = {"pixel_values": torch.randn(4, 3, 128, 128), "labels": torch.tensor([0, 1, 1, 0])}
    else:
        tokens = torch.randint(4, 600, (8, 128))
        seen = torch.arange(128) < torch.tensor([128, 100, 128, 17, 64, 128, 90, 127])[:, None]
        batch = {"input_ids": tokens.where(seen, 1), "attention_mask": seen.long(), "labels": tokens.where(seen, -100)}
    return model, (), batch


def build(label):
    """The model of a label like "timm:resnet18", and the arguments of a call."""
    suite, _, name = label.partition(":")
    if suite == "text":
        return transformers_model(name)
    images = torch.randn(4, 3, 96, 96)
    if suite == "timm":
        import timm

        fixed = name in [*timm.list_models("*_224"), "test_vit", "coat_lite_tiny", "convit_tiny"]
        size = timm.get_pretrained_cfg(name).input_size[-1] if fixed else 96
        return timm.create_model(name, num_classes=10), (torch.randn(2 if size > 160 else 4, 3, size, size),), {}
    import torchvision

    if name == "raft_small":
        return torchvision.models.get_model(name), tuple(torch.randn(2, 2, 3, 128, 128)), {"num_flow_updates": 2}
    options = {"weights_backbone": None} if name.startswith(("lraspp", "deeplab")) else {}
    return torchvision.models.get_model(name, num_classes=10, **options), (images,), {}
