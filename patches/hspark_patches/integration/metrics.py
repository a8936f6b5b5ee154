"""Reports our counts, and makes SGLang's own speculative figures true for ragged chains.

SGLang takes every step to propose the whole verify width, and counts what was accepted past a
request's end. It would also repeat our counts, step by step, in every streamed chunk. This goes
when a worker can report what it proposed, and customised info can be summed.
"""

import logging
from collections.abc import Callable
from typing import Any

from sglang_hspark.counts import Counts
from sglang_hspark.hooks import Hook
from sglang_hspark.kinds import label_of
from sglang_hspark.options import COUNTS_KEY, LABELS_KEY, SOURCES_KEY, options_of

logger = logging.getLogger(__name__)


def _sum_counts(
    original: Callable[..., None],
    manager: Any,
    meta_info: dict[str, Any],
    state: Any,
    info: dict[str, list[Any]],
    index: int,
    finish_reason: Any,
) -> None:
    others = {key: values for key, values in info.items() if key != COUNTS_KEY}
    original(manager, meta_info, state, others, index, finish_reason)
    if COUNTS_KEY not in info:
        return
    steps = list(filter(None, info[COUNTS_KEY][index]))
    state.hspark_counts = counts = getattr(state, "hspark_counts", Counts()).plus(steps)
    label = label_of(options_of(manager.server_args).drafter)
    meta_info[SOURCES_KEY] = counts.sources(label)
    if finish_reason is not None:
        meta_info[COUNTS_KEY] = counts.summary(label)
    if (state.obj.sampling_params.get("custom_params") or {}).get(LABELS_KEY):
        labels = "".join(Counts._make(step).labels for step in steps)
        meta_info[LABELS_KEY] = state.hspark_labels = getattr(state, "hspark_labels", "") + labels


def _true_rate(_: None, manager: Any, meta_info: dict[str, Any], *args: Any) -> None:
    if COUNTS_KEY in meta_info and "spec_accept_rate" in meta_info:
        counts = meta_info[COUNTS_KEY]
        verified, accepted = (sum(counts[stage].values()) for stage in ("verified", "accepted"))
        meta_info["spec_num_proposed_drafts"] = verified
        meta_info["spec_num_correct_drafts"] = accepted
        meta_info["spec_accept_rate"] = accepted / max(verified, 1)


def _report_step(
    original: Callable[..., None],
    reporter: Any,
    in_graph: bool,
    running_batch: Any,
    num_generated_tokens: int,
) -> None:
    decoder = reporter.scheduler.draft_worker.decoder
    step, unlogged = decoder.meter.last, decoder.meter.unlogged
    emitted, requests = sum(step.sources().values()), step.total("chains")
    reporter.num_generated_tokens += emitted - num_generated_tokens
    if not requests:
        return
    reporter.spec_num_accept_tokens += emitted
    reporter.spec_num_forward_ct += requests
    reporter.spec_num_cap_tokens += step.total("verified") + requests
    # The reporter divides this by the longest chain for each request and step.
    rate = unlogged.total("accepted") / max(unlogged.total("verified"), 1)
    reporter.spec_num_correct_drafts = (
        rate * reporter.spec_num_forward_ct * (decoder.target.width - 1)
    )
    if reporter.current_scheduler_metrics_enabled:
        decoder.meter.export(reporter.metrics_collector.labels)
    original(reporter, in_graph, running_batch, emitted)
    # SGLang has just written its line. Only under DSPARK does it ask for our part of that.
    if not reporter.spec_num_forward_ct and decoder.meter.unlogged.total("chains"):
        line = decoder.meter.log_line()
        if reporter.is_stats_logging_rank:
            logger.info("Decode batch, %s", line)


_MANAGER = "srt.managers.tokenizer_manager.TokenizerManager"
_REPORTER = "srt.managers.scheduler_components.metrics_reporter.SchedulerMetricsReporter"
HOOKS = [
    Hook(f"{_MANAGER}.update_request_meta_info", "around", _sum_counts),
    Hook(f"{_MANAGER}._calculate_spec_decoding_metrics", "after", _true_rate),
    Hook(f"{_REPORTER}.update_spec_metrics", "replace", lambda *args, **kwargs: None),
    Hook(f"{_REPORTER}.report_decode_stats", "around", _report_step),
]
