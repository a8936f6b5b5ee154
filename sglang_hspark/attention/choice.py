"""Which attention backends can serve a model on a card, and what stops the others.

There are three questions. `kernel_obstacle` asks whether a backend computes this model's
attention at all, which is all that the drafter needs, because its blocks are of one length.
`even_obstacle` asks whether it also verifies the target's chains, padded to one length, and
`ragged_obstacle` whether it verifies them packed.

The answers are read from the sources of SGLang, FlashInfer and FlashAttention. SGLang's own rules
for each model are not repeated here: the patch `backends` asks SGLang for those.
"""

from typing import Any, NamedTuple

from sglang_hspark.options import options_of

CPU_BACKEND = "hspark_cpu"  # the CPU platform's
# The best first. Only FlashInfer's path has run on a GPU, and it alone splits the KV by the rows
# that each request really has.
RAGGED_BACKENDS = ("flashinfer", "fa3", "trtllm_mha", "trtllm_mla", "fa4", CPU_BACKEND)
# These are tried if none was named. For latent attention the first is SGLang's own choice.
EVEN_BACKENDS = ("trtllm_mla", "flashinfer", "fa3", "trtllm_mha", "fa4", "triton", CPU_BACKEND)
DRAFT_BACKENDS = ("flashinfer", "fa3", "trtllm_mha", "fa4", "triton", CPU_BACKEND)
ANOTHER_ALGORITHM = "serve it with another --speculative-algorithm"
PADDED_WIDTH = 16  # the most rows a request on a backend that pads all requests to the longest

# A card is named by the major number of its compute capability. Ada's is Ampere's.
CPU, OTHER_DEVICE, TURING, AMPERE, HOPPER, SM100, SM110, SM120 = -1, 0, 7, 8, 9, 10, 11, 12
_CUDA = (TURING, AMPERE, HOPPER, SM100, SM110, SM120)
_CARDS = {
    "flashinfer": _CUDA,
    "fa3": (AMPERE, HOPPER),
    "fa4": (HOPPER, SM100, SM110, SM120),  # on Ampere it cannot read a paged KV cache
    "trtllm_mha": (HOPPER, SM100, SM120),
    "trtllm_mla": (SM100,),
    "triton": _CUDA,
    "dsa": (HOPPER, SM100, SM120),
    "dsv4": (HOPPER, SM100, SM120),
    CPU_BACKEND: (CPU,),
}
_LATENT_CARDS = {"fa3": (HOPPER,), "fa4": (SM100, SM110), "trtllm_mla": (SM100,)}
_LATENT_CARDS |= {"flashinfer": _CUDA, "triton": _CUDA, CPU_BACKEND: (CPU,)}
_LATENT_ALONE = ("flashmla", "cutlass_mla", "cutedsl_mla", "tokenspeed_mla")  # SGLang checks these
_UNQUANTISED_KV = ("auto", "bf16", "bfloat16")


class Attention(NamedTuple):
    """What one model's attention asks of a backend, in one launch."""

    card: int
    head_sizes: frozenset[tuple[int, int]]  # of keys and of values, for each kind of layer
    latent: bool = False
    mixed_heads: bool = False  # whether sliding-window layers have other head counts
    sinks: bool = False
    logit_cap: bool = False
    length_temperature: bool = False  # Grok scales its logits by the position
    chunk: int | None = None  # of chunked local attention, if the context passes one chunk
    chunks_on_host: bool = False  # whether SGLang cuts verify passes into chunks: never in graphs
    float32: bool = False
    kv_dtype: str = "auto"
    page_size: int | None = None  # None while a backend may still choose it
    deterministic: bool = False
    width: int = 1  # the most rows a request
    own_backend: str | None = None  # if only one computes this attention. SGLang checks its flags


def runs_on(backend: str, card: int) -> bool:
    return card in _CARDS.get(backend, ())


def kernel_obstacle(backend: str, attention: Attention) -> str | None:
    """Why the backend cannot compute this attention, as words that follow its name."""
    card, kernel = attention.card, backend != "triton" and attention.card != CPU
    flash = backend in ("fa3", "fa4")
    obstacles = {
        "does not run on this device": not runs_on(backend, card),
        "has no latent attention (MLA) on this device": attention.latent
        and card not in _LATENT_CARDS.get(backend, ()),
        "has only latent attention (MLA)": backend == "trtllm_mla" and not attention.latent,
        "has no attention sinks on this device": attention.sinks
        and (backend in ("flashinfer", CPU_BACKEND) or (flash and card == AMPERE)),
        # FlashInfer could, but SGLang plans it without the cap, which is then ignored.
        "cannot soft-cap attention": attention.logit_cap and not flash and backend != "triton",
        "cannot scale attention by position": attention.length_temperature and backend != "triton",
        "has no kernel for this model's head size": kernel
        and not attention.latent
        and not all(_has_head_size(backend, card, *sizes) for sizes in attention.head_sizes),
        "plans for one shape of heads, and this model has several": backend == "flashinfer"
        and not attention.latent
        and (attention.mixed_heads or len(attention.head_sizes) > 1),
        "has no kernel for float32": kernel and attention.float32,
        f"cannot read --kv-cache-dtype {attention.kv_dtype} on this device": attention.kv_dtype
        not in _UNQUANTISED_KV + _quantised_kv(backend, card),
        f"cannot read pages of {attention.page_size}": backend == "trtllm_mha"
        and attention.page_size not in (None, 16, 32, 64, 128),
        "splits its work by the batch, against --enable-deterministic-inference": (
            attention.deterministic and backend in ("flashinfer", "trtllm_mha", "trtllm_mla")
        ),
    }
    return next((words for words, present in obstacles.items() if present), None)


def block_obstacle(backend: str, attention: Attention) -> str | None:
    """Why it cannot run DSpark or DFlash. On fa4, SGLang leaves their KV cache unquantised."""
    return kernel_obstacle(
        backend, attention._replace(kv_dtype="auto") if backend == "fa4" else attention
    )


def even_obstacle(backend: str, attention: Attention) -> str | None:
    """Why the backend cannot verify the target's chains at one width."""
    if own := attention.own_backend:
        if backend != own:
            return "would lose this model's own kind of attention"
        return None if runs_on(own, attention.card) else "does not run on this device"
    if backend in _LATENT_ALONE and attention.latent:
        return None
    if backend not in EVEN_BACKENDS:
        return "is not known to verify this model's chains"
    if obstacle := kernel_obstacle(backend, attention):
        return obstacle
    if attention.chunk and not (backend in ("fa3", "fa4") and attention.chunks_on_host):
        return f"would lose this model's chunked local attention past {attention.chunk} tokens"
    return None


def ragged_obstacle(backend: str, attention: Attention) -> str | None:
    """Why the backend cannot verify them packed."""
    if obstacle := even_obstacle(backend, attention):
        return obstacle
    if backend not in RAGGED_BACKENDS or (backend == "flashinfer" and attention.latent):
        return "cannot verify chains of uneven length"
    if backend == "trtllm_mha" and attention.card != SM100:
        return "cannot verify chains of uneven length on this device"
    if backend == "trtllm_mla" and attention.width > PADDED_WIDTH:
        return "pads every request to the longest chain"
    return None


def verifying_field(server_args: Any) -> str:
    """The field of ServerArgs that names the backend of verify passes, as the user gave them."""
    split = f"{server_args.speculative_attention_mode}_attention_backend"
    return split if getattr(server_args, split) else "attention_backend"


def verifying_flag(server_args: Any) -> str:
    return "--" + verifying_field(server_args).replace("_", "-")


def another_backend(server_args: Any) -> str:
    """The remedy for a target's backend that fails once the model has loaded."""
    others = options_of(server_args).other_backends
    return f"pass {verifying_flag(server_args)} {others[0]}" if others else ANOTHER_ALGORITHM


def _has_head_size(backend: str, card: int, key: int, value: int) -> bool:
    if backend == "flashinfer":
        return key == value and key in (64, 128, 256)
    if backend == "trtllm_mha":
        return key == value and key in (64, 128, 256, 512)
    if key % 8 or value % 8:
        return False
    if backend == "fa4" and card in (SM100, SM110):
        return max(key, value) <= 128 or (key, value) in ((192, 128), (256, 256))
    if backend == "fa4" and card == HOPPER and key == value == 512:
        return True
    return max(key, value) <= 256 and (key == value or card != AMPERE)


def _quantised_kv(backend: str, card: int) -> tuple[str, ...]:
    if backend == "fa3":
        return ("fp8_e4m3",) if card == HOPPER else ()
    if backend == "fa4":  # SGLang gives it 16-bit queries in a verify pass, and no FP8 scales
        return ("mxfp8",) if card == SM100 else ()
    return ("fp8_e4m3",) if backend.startswith("trtllm") else ("fp8_e4m3", "fp8_e5m2")
