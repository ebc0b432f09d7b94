"""The ways of reusing spans that an evaluation compares."""

from collections.abc import Sequence
from dataclasses import dataclass

from affix.engine.requests.request import AnchorSelector, Reuse

ALONE = "-alone"
"""Ends the name of a few-shot layout whose span is encoded alone."""
REWORDED = ("follow-up", "labelled", "tagged")
"""Layouts of documents whose text isn't `packed`'s, so each has a reference of its own."""


@dataclass(frozen=True, slots=True)
class Setting:
    layout: str
    ratio: float | None = None
    """None is the reference: full attention, with nothing reused."""
    selector: AnchorSelector | None = None
    """None where there is nothing to select."""
    anchors_only: bool = False
    depth: float = 1.0
    shuffled: bool = False
    """Full attention over the documents in another order: the yardstick for reuse."""
    calibrated: bool = False

    @property
    def reuse(self) -> Reuse:
        return Reuse(
            cache=self.ratio is not None,
            anchor_ratio=self.ratio,
            anchor_selector=self.selector or "attention",
            anchor_depth=self.depth,
            anchors_only=self.anchors_only,
            calibrated=self.calibrated,
        )

    @property
    def method(self) -> str:
        if self.ratio is None:
            return "full attention" + ", shuffled" * self.shuffled
        if self.ratio == 0:
            return "direct reuse" + ", calibrated" * self.calibrated
        words = [f"{self.ratio * 100:g}%", self.selector, "anchors", self.anchors_only and "only"]
        words.append(self.depth < 1 and f"to {self.depth * 100:g}% depth")
        return " ".join(word for word in words if word) + ", calibrated" * self.calibrated


Comparisons = dict[Setting, list[Setting]]
"""Each reference, and the settings that are compared with it."""


def sweep(
    layout: str,
    ratios: Sequence[float],
    selectors: Sequence[AnchorSelector],
    ablation: bool,
    depths: Sequence[float] = (1.0,),
) -> list[Setting]:
    settings = []
    for ratio in sorted(set(ratios)):
        if ratio in (0, 1):
            settings.append(Setting(layout, ratio))
            continue
        settings += [
            Setting(layout, ratio, selector, depth=depth)
            for selector in selectors
            for depth in dict.fromkeys(depths)
        ]
        if ablation:
            settings.append(Setting(layout, ratio, selectors[0], anchors_only=True))
    return settings
