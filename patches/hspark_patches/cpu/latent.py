"""Has latent attention always read its cache as one KV head, the only form that ours knows.

SGLang would expand the keys of a prompt with no prefix, and not pass on those to cache. This goes
when it asks the backend.
"""

from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry
from sglang.srt.models.deepseek_common.attention_forward_methods import AttnForwardMethod

from sglang_hspark.attention.choice import CPU_BACKEND
from sglang_hspark.hooks import Hook

AttentionBackendRegistry.register(CPU_BACKEND, lambda *_: AttnForwardMethod.MLA)
HOOKS: list[Hook] = []
