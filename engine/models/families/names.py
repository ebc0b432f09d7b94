"""The tensor names of each family's published checkpoints."""

from dataclasses import replace

from affix.engine.models.tensor_names import ExpertNames, RecurrentNames, TensorNames

# Where multimodal checkpoints keep the text model.
_MULTIMODAL = (("", "language_model."), ("model.", "model.language_model."))

LLAMA = TensorNames(
    embedding="model.embed_tokens",
    layer="model.layers",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    up=("mlp.gate_proj", "mlp.up_proj"),
    down="mlp.down_proj",
    final_norm="model.norm",
)

QWEN3 = replace(LLAMA, query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")

QWEN3_VL = replace(QWEN3, prefixes=_MULTIMODAL)

IDEFICS3 = replace(
    LLAMA, prefixes=(("model.", "model.text_model."),), unused=r"^model\.(vision_model|connector)\."
)

_EXPERTS = ExpertNames(
    router="mlp.gate",
    up=("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
    down="mlp.experts.{}.down_proj",
    shared="mlp.shared_experts",
)

QWEN3_MOE = replace(QWEN3, experts=_EXPERTS)

MIXTRAL = replace(
    LLAMA,
    experts=ExpertNames(
        router="block_sparse_moe.gate",
        up=("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
        down="block_sparse_moe.experts.{}.w2",
    ),
)

GRANITE_MOE = replace(
    LLAMA,
    experts=ExpertNames(
        router="block_sparse_moe.router.layer",
        up=("block_sparse_moe.input_linear",),
        down="block_sparse_moe.output_linear",
    ),
)

PHI3 = replace(LLAMA, qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",))

GEMMA3 = replace(
    QWEN3,
    attention_post_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_post_norm="post_feedforward_layernorm",
    prefixes=_MULTIMODAL,
)

GEMMA4 = replace(
    GEMMA3,
    experts=ExpertNames(
        router="router.proj",
        up=("experts.{}.gate_proj", "experts.{}.up_proj"),
        down="experts.{}.down_proj",
        gains="router.per_expert_scale",
        norms=(
            "router.scale",
            "pre_feedforward_layernorm_2.weight",
            "post_feedforward_layernorm_1.weight",
            "post_feedforward_layernorm_2.weight",
        ),
    ),
    layer_scale="model.layers.{}.layer_scalar",
)

DIFFUSION_GEMMA = replace(
    GEMMA4,
    prefixes=(("model.", "model.decoder."), ("model.", "model.encoder.language_model.")),
    layer_scale="model.encoder.language_model.layers.{}.layer_scalar",
    canvas_scale="model.decoder.layers.{}.layer_scalar",
)

QWEN3_5 = replace(
    QWEN3,
    recurrent=RecurrentNames(
        module="linear_attn", project=("in_proj_qkv", "in_proj_z"), rates=("in_proj_b", "in_proj_a")
    ),
    experts=replace(_EXPERTS, shared="mlp.shared_expert", shared_gate="mlp.shared_expert_gate"),
    prefixes=_MULTIMODAL,
)

QWEN3_NEXT = replace(
    QWEN3_5,
    recurrent=RecurrentNames(
        module="linear_attn", project=("in_proj_qkvz",), rates=("in_proj_ba",), by_key_head=True
    ),
)

GRANITE_HYBRID = replace(
    GRANITE_MOE,
    recurrent=RecurrentNames(module="mamba", project=("in_proj",), rates=("in_proj",)),
    up=("shared_mlp.input_linear",),
    down="shared_mlp.output_linear",
)

GPT_OSS = replace(
    LLAMA, sinks="self_attn.sinks", experts=replace(_EXPERTS, router="mlp.router", interleaved=True)
)

DEEPSEEK = replace(LLAMA, experts=replace(_EXPERTS, bias="e_score_correction_bias"))

LLADA2 = replace(
    LLAMA,
    embedding="model.word_embeddings",
    qkv=("attention.query_key_value",),
    query_norm="attention.query_layernorm",
    key_norm="attention.key_layernorm",
    out="attention.dense",
    experts=_EXPERTS,
)

LLADA = TensorNames(
    embedding="model.transformer.wte",
    layer="model.transformer.blocks",
    attention_norm="attn_norm",
    qkv=("q_proj", "k_proj", "v_proj"),
    out="attn_out",
    mlp_norm="ff_norm",
    up=("ff_proj", "up_proj"),
    down="ff_out",
    final_norm="model.transformer.ln_f",
    head="model.transformer.ff_out",
)

MODERNBERT = TensorNames(
    embedding="model.embeddings.tok_embeddings",
    embedding_norm="model.embeddings.norm",
    layer="model.layers",
    attention_norm="attn_norm",
    qkv=("attn.Wqkv",),
    out="attn.Wo",
    mlp_norm="mlp_norm",
    up=("mlp.Wi",),
    down="mlp.Wo",
    final_norm="model.final_norm",
    head_dense="head.dense",
    head_norm="head.norm",
    head="decoder",
)

FALCON = TensorNames(
    embedding="transformer.word_embeddings",
    layer="transformer.h",
    attention_norm="input_layernorm",
    qkv=("self_attention.query_key_value",),
    out="self_attention.dense",
    mlp_norm="post_attention_layernorm",
    up=("mlp.dense_h_to_4h",),
    down="mlp.dense_4h_to_h",
    final_norm="transformer.ln_f",
    grouped_qkv=True,
)

MPT = TensorNames(
    embedding="transformer.wte",
    layer="transformer.blocks",
    attention_norm="norm_1",
    qkv=("attn.Wqkv",),
    out="attn.out_proj",
    mlp_norm="norm_2",
    up=("ffn.up_proj",),
    down="ffn.down_proj",
    final_norm="transformer.norm_f",
)

GPT2 = TensorNames(
    embedding="transformer.wte",
    position_embedding="transformer.wpe",
    layer="transformer.h",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    out="attn.c_proj",
    mlp_norm="ln_2",
    up=("mlp.c_fc",),
    down="mlp.c_proj",
    final_norm="transformer.ln_f",
    transposed=True,
)
