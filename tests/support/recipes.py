"""The recipes of SGLang's cookbook that speculate.

The cards, variables and flags are the cookbook's (docs/src/snippets in sgl-project/sglang, under
Apache-2.0), less the paths. The configs are small ones of each architecture, written from SGLang's
model code and not from the checkpoints.
"""

from typing import NamedTuple


class Recipe(NamedTuple):
    card: str
    algorithm: str
    flags: str
    model: dict
    drafter: dict | None = None  # unless the model's checkpoint holds it
    variables: dict | None = None


def config(architecture, model_type, **fields):
    return {"architectures": [architecture], "model_type": model_type, "dtype": "bfloat16"} | fields


SIZES = {
    "hidden_size": 1024,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_hidden_layers": 4,
    "vocab_size": 1000,
    "max_position_embeddings": 262144,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
WINDOWS = {"sliding_window": 128, "layer_types": ["full_attention", "sliding_attention"] * 2}
LATENT = SIZES | {
    "num_key_value_heads": 32,
    "q_lora_rank": 512,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
SPARSE = {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64}
NEXTN = {"num_nextn_predict_layers": 1}

GATED_DELTA = SIZES | {
    "head_dim": 256,
    "full_attention_interval": 4,
    "mtp_num_hidden_layers": 1,
    "partial_rotary_factor": 0.25,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
}
QWEN_DENSE = config("Qwen3_5ForConditionalGeneration", "qwen3_5", text_config=GATED_DELTA)
QWEN_MOE = config("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", text_config=GATED_DELTA)
INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
QWEN_NEXT = config(
    "Qwen4ExpForConditionalGeneration",
    "qwen4_exp",
    text_config=GATED_DELTA | INDEXER | {"ple_layer_ids": [2]},
)

KDA = {
    "kda_layers": [1, 2, 3],
    "full_attn_layers": [4],
    "num_heads": 32,
    "head_dim": 128,
    "short_conv_kernel_size": 4,
}
KIMI_TEXT = LATENT | {"architectures": ["KimiLinearForCausalLM"], "linear_attn_config": KDA}
KIMI = config("KimiK3ForConditionalGeneration", "kimi_k3", text_config=KIMI_TEXT)
KIMI_PRO = config("KimiK31ForConditionalGeneration", "kimi_k31", text_config=KIMI_TEXT | SPARSE)

GLM = config("GlmMoeDsaForCausalLM", "glm_moe_dsa", **LATENT | SPARSE | NEXTN)
GLM_FLASH = config(
    "Glm5NextForConditionalGeneration",
    "glm5_next",
    text_config=LATENT | SPARSE | NEXTN | {"qk_rope_head_dim": 0, "mhc": True, "index_kpool": 4},
)

NEMOTRON = config(
    "NemotronH_Omni_Reasoning_V3",
    "nemotron_h_omni",
    vision_config={"video_temporal_patch_size": 2},
    llm_config=SIZES
    | NEXTN
    | {
        "model_type": "nemotron_h",
        "layers_block_type": ["mamba", "moe", "attention", "moe"],
        "mtp_layers_block_type": ["attention", "moe"],
    },
)

COMPRESSED = SIZES | {
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "sliding_window": 128,
    "compress_ratios": [0, 4, 128, 4],
    "hc_mult": 4,
}
DEEPSEEK = config("DeepseekV4ForCausalLM", "deepseek_v4", **COMPRESSED | SPARSE | NEXTN)
BUNDLED_DSPARK = {
    "dspark_block_size": 5,
    "dspark_markov_rank": 8,
    "dspark_noise_token_id": 3,
    "dspark_target_layer_ids": [1, 2],
}
DEEPSEEK_FLASH = config(
    "DeepseekV41ForCausalLM",
    "deepseek_v41",
    text_config=COMPRESSED | SPARSE | BUNDLED_DSPARK | {"engram_layer_ids": [1]},
)

MINIMAX = config("MiniMaxM3SparseForConditionalGeneration", "minimax_m3_vl", text_config=SIZES)

# The checkpoint brings its own config class. Llama's stands in, as it keeps any field.
MIMO = config(
    "MiMoV2ForCausalLM",
    "llama",
    **SIZES | {"num_key_value_heads": 4, "head_dim": 192, "max_position_embeddings": 1048576},
    v_head_dim=128,
    swa_num_key_value_heads=8,
    swa_head_dim=192,
    swa_v_head_dim=128,
    sliding_window=128,
    hybrid_layer_pattern=[0, 1, 1, 0],
    add_swa_attention_sink_bias=True,
    attention_projection_layout="fused_qkv",
)
LAGUNA = config(
    "LagunaForCausalLM", "laguna", **SIZES | WINDOWS, num_attention_heads_per_layer=[48, 72] * 2
)
MUSE = config(
    "MuseSparkForConditionalGeneration",
    "muse_spark",
    text_config=SIZES | WINDOWS | {"head_dim": 64},
)

BLOCKS = SIZES | {"num_hidden_layers": 2, "num_target_layers": 4}
TAPS = {"mask_token_id": 3, "target_layer_ids": [1, 2]}
DSPARK = config(
    "DSparkDraftModel",
    "qwen3",
    **BLOCKS,
    block_size=7,
    markov_rank=8,
    markov_head_type="vanilla",
    dflash_config=TAPS,
)
DFLASH2 = config(
    "DFlash2DraftModel",
    "qwen3",
    **BLOCKS,
    dflash_config=TAPS | {"block_size": 8, "selector_rank": 8, "selector_top_k": 16},
)
MIMO_DFLASH = config(
    "DFlashDraftModel",
    "qwen3",
    **BLOCKS,
    block_size=8,
    dflash_config=TAPS | {"attention_sink_bias": True},
)
LAGUNA_DFLASH = config(
    "DFlashLagunaForCausalLM",
    "laguna",
    **BLOCKS,
    layer_types=["sliding_attention"] * 2,
    dflash_config=TAPS | {"block_size": 16},
)

RECIPES = {
    "Qwen3.8-27B": Recipe(
        "H200",
        "DSPARK",
        """--trust-remote-code --kv-cache-dtype fp8_e4m3 --mem-fraction-static 0.85
        --attention-backend flashinfer --chunked-prefill-size 32768 --max-prefill-tokens 32768
        --reasoning-parser qwen3 --tool-call-parser qwen3_coder
        --speculative-draft-attention-backend flashinfer
        --mamba-radix-cache-strategy extra_buffer --mamba-ssm-dtype float32""",
        QWEN_DENSE,
        DSPARK,
    ),
    "Qwen3.8-Flash-Next": Recipe(
        "H200",
        "NEXTN",
        """--tp 4 --mem-fraction-static 0.85 --chunked-prefill-size 8192
        --linear-attn-prefill-backend flashinfer --linear-attn-decode-backend flashinfer
        --linear-attn-verify-backend triton --mamba-ssm-dtype bfloat16
        --speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4
        --max-running-requests 96 --reasoning-parser auto""",
        QWEN_NEXT,
    ),
    "Qwen3.5-397B": Recipe(
        "H100",
        "NEXTN",
        """--tp 8 --reasoning-parser qwen3 --tool-call-parser qwen3_coder
        --speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4
        --mamba-radix-cache-strategy extra_buffer --enable-symm-mem
        --flashinfer-allreduce-fusion-backend auto --mem-fraction-static 0.8""",
        QWEN_MOE,
    ),
    "Kimi-K3": Recipe(
        "H200",
        "DSPARK",
        """--trust-remote-code --tp-size 16 --ep-size 16 --nnodes 2 --moe-runner-backend marlin
        --decode-attention-backend flashmla --enable-symm-mem --mem-fraction-static 0.85
        --reasoning-parser kimi_k3 --tool-call-parser kimi_k3 --speculative-dspark-block-size 7
        --enable-linear-replayssm-spec""",
        KIMI,
        DSPARK,
        variables={
            "NCCL_MNNVL_ENABLE": "1",
            "NCCL_CUMEM_ENABLE": "1",
            "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",
        },
    ),
    "Kimi-K3.1-Pro": Recipe(
        "B300",
        "DFLASH",
        """--trust-remote-code --tp-size 8 --mem-fraction-static 0.85 --max-running-requests 64
        --weight-loader-prefetch-checkpoints
        --model-loader-extra-config '{"enable_multithread_load": true}'
        --reasoning-parser kimi_k3 --tool-call-parser kimi_k3 --speculative-dflash-block-size 8
        --speculative-draft-kv-cache-dtype fp8_e4m3
        --speculative-draft-attention-backend cutedsl_mla --enable-linear-replayssm-spec""",
        KIMI_PRO,
        DFLASH2,
    ),
    "GLM-5.3-Flash": Recipe(
        "H200",
        "EAGLE",
        """--tp-size 8 --ep-size 8 --mem-fraction-static 0.75 --dsa-prefill-backend tilelang
        --dsa-decode-backend tilelang --kv-cache-dtype bfloat16 --moe-runner-backend deep_gemm
        --speculative-num-steps 5 --speculative-eagle-topk 1 --speculative-num-draft-tokens 6
        --reasoning-parser glm45 --tool-call-parser glm47
        --cuda-graph-backend-prefill breakable""",
        GLM_FLASH,
    ),
    "Nemotron 3.5 Super": Recipe(
        "H200",
        "EAGLE",
        """--trust-remote-code --tp-size 8 --context-length 16384 --kv-cache-dtype fp8_e4m3
        --mamba-ssm-dtype bfloat16 --moe-runner-backend triton --disable-flashinfer-autotune
        --chunked-prefill-size 1024 --max-prefill-tokens 8192 --speculative-num-steps 3
        --speculative-eagle-topk 1 --speculative-num-draft-tokens 4
        --reasoning-parser nemotron_3 --tool-call-parser qwen3_coder""",
        NEMOTRON,
    ),
    "DeepSeek-V4-Pro": Recipe(
        "H200",
        "EAGLE",
        """--trust-remote-code --tp 8 --moe-runner-backend flashinfer_mxfp4
        --flashinfer-mxfp4-moe-precision fp8 --speculative-num-steps 3
        --speculative-eagle-topk 1 --speculative-num-draft-tokens 4 --mem-fraction-static 0.90""",
        DEEPSEEK,
    ),
    "DeepSeek-V4.1-Flash": Recipe(
        "B200",
        "DSPARK",
        """--trust-remote-code --tp 4 --ep-size 4 --mem-fraction-static 0.8
        --speculative-dspark-block-size 5 --cuda-graph-max-bs-decode 64 --reasoning-parser auto
        --tool-call-parser auto""",
        DEEPSEEK_FLASH,
    ),
    "GLM-5.3": Recipe(
        "H200",
        "EAGLE",
        """--tp 8 --speculative-num-steps 5 --speculative-eagle-topk 1
        --speculative-num-draft-tokens 6 --mem-fraction-static 0.8""",
        GLM,
    ),
    "MiniMax-M3.1-Flash": Recipe(
        "B200",
        "DSPARK",
        """--trust-remote-code --reasoning-parser minimax-m3 --tool-call-parser minimax-m3 --tp 4
        --moe-runner-backend flashinfer_trtllm_routed --page-size 128
        --speculative-use-block-verification --speculative-num-steps 1
        --speculative-eagle-topk 1 --speculative-num-draft-tokens 8
        --speculative-dspark-block-size 7 --monokernel-backend msa --disable-attn-tp-gather
        --max-running-requests 8 --mem-fraction-static 0.8""",
        MINIMAX,
        variables={
            "FMHA_SM100_ALLOW_JIT": "1",
            "ALLOW_JIT": "1",
            "SGLANG_FORCE_COARSE_WAR_BARRIER": "1",
        },
    ),
    "MiMo-V2.6": Recipe(
        "B300",
        "DFLASH",
        """--served-model-name mimo-v2.6-flash --tp 4 --ep 4 --dp 1 --pp-size 1
        --moe-runner-backend deep_gemm --moe-a2a-backend deepep --deepep-mode auto
        --moe-dense-tp-size 1 --enable-dp-lm-head --log-level-http warning
        --enable-cache-report --page-size 1 --cuda-graph-max-bs-decode 64
        --max-running-requests 64 --trust-remote-code --mem-fraction-static 0.6
        --swa-full-tokens-ratio 0.03 --chunked-prefill-size 49152 --max-prefill-tokens 65536
        --reasoning-parser mimo --tool-call-parser mimo --attention-backend fa4
        --speculative-num-draft-tokens 8 --context-length 1048576
        --cuda-graph-backend-prefill disabled --mm-enable-dp-encoder --mm-attention-backend fa4""",
        MIMO,
        MIMO_DFLASH,
    ),
    "Laguna-S-2.1": Recipe(
        "H200",
        "DFLASH",
        """--trust-remote-code --reasoning-parser poolside_v1 --tool-call-parser poolside_v1
        --tp 8 --attention-backend fa3 --page-size 1 --mem-fraction-static 0.7""",
        LAGUNA,
        LAGUNA_DFLASH,
    ),
    "Muse Spark Open": Recipe(
        "H200",
        "DFLASH",
        """--tp-size 8 --ep-size 8 --quantization modelopt_fp4 --moe-runner-backend marlin
        --mem-fraction-static 0.85 --speculative-draft-attention-backend fa4
        --speculative-num-draft-tokens 8 --mm-feature-transport cpu --enable-hierarchical-cache
        --hicache-size 200 --reasoning-parser muse --tool-call-parser muse""",
        MUSE,
        DFLASH2,
    ),
}
