"""Tell measurements of the machine, such as step times, from results. Only results must repeat."""

import re
from pathlib import Path

from tk_ckpt._drill.comparison import Difference
from tk_ckpt._drill.probe.trace import Record

_MEASUREMENTS = re.compile(
    r"\b(\w*time[rs]?|timings?|timestamp|date|clock|wall|elapsed|duration|eta|latency"
    r"|secs?|seconds|ms|minutes|hours|speed|throughput|[fist]ps|per (s|min|minute|hour)|mfu|tflops"
    r"|mem|memory|v?ram|rss|[gm]i?b|pid)\b"
)
_RESULTS = re.compile(
    r"\b(loss(es)?|acc|accuracy|top\d*|errors?|scores?|ppl|perplexity|f1|auc|auroc|precision"
    r"|recall|m?iou|map|mae|r?mse|bleu|wer|fid|psnr|rewards?|returns?|norm|lr|best)\b"
)
_READS_A_CLOCK = re.compile(
    r"^[ \t]*(import .*\b(time|datetime|timeit)\b|from (time|datetime|timeit) )|elapsed_time\(",
    re.M,
)
_UNSEEDED = re.compile(r"(default_rng|random\.RandomState|\bRandom|\.seed)\(\s*(None)?\s*\)")


def _words(key: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"/s\b", " per s", key))
    return re.sub(r"[^a-z0-9]+", " ", spaced.lower())


def could_be_a_time(difference: Difference) -> bool:
    """Tell whether it is in plain numbers, under a name that does not promise a result."""
    return bool(difference.key) and not _RESULTS.search(_words(difference.key))


def is_named_as_a_time(difference: Difference) -> bool:
    return could_be_a_time(difference) and bool(_MEASUREMENTS.search(_words(difference.key)))


class Sources:
    """What the text of the script's own files says about values that never repeat."""

    def __init__(self, trace: list[Record]) -> None:
        paths = {Path(file) for record in trace for file in record.sources}
        texts = {path: path.read_text("utf-8", "replace") for path in paths if path.is_file()}
        self.reads_a_clock = any(_READS_A_CLOCK.search(text) for text in texts.values())
        self.unseeded = [
            f"{path.name}:{number}"
            for path, text in sorted(texts.items())
            for number, line in enumerate(text.splitlines(), 1)
            if _UNSEEDED.search(line.partition("#")[0])
        ]
