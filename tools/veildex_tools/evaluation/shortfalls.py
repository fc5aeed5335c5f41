"""Tell the user what a run samples or leaves out, and what the rest would need."""

from veildex.errors import InvalidInputError
from veildex_tools.evaluation import rates
from veildex_tools.evaluation.splits import SINGLE, STRANGERS_MIN, Split

MATED_MIN = 2
LINKED_MIN = 100  # mated pairs, for a histogram of them to mean anything


def require_mates(split: Split) -> None:
    if split.mated < MATED_MIN:
        images = "two" if split.images == SINGLE else sum(split.images)
        raise InvalidInputError(
            f"an evaluation needs at least {MATED_MIN} subjects with {images} embeddings each, "
            f"received {split.mated}; {STRANGERS_MIN} such subjects are enough for a threshold too"
        )


def notes(subjects_in_file: int, split: Split, fusion_split: Split) -> list[str]:
    lines = []

    def leave_out(part: str, need: str, subjects: int) -> None:
        lines.append(f"Left out: {part}. That needs {need}; this run has {subjects:,} subjects.")

    sampled = len(split.probes)
    if split.images != SINGLE:
        lines.append(
            f"Images are pooled, {split.images.reference} for an enrolment and {split.images.probe} for a "
            f"probe, and no pool is refused. Each round takes {sampled:,} subjects who have enough. "
            "Fusion is not pooled."
        )
    elif sampled < subjects_in_file:
        lines.append(f"Each round samples {sampled:,} of the subjects; raise --max-subjects for more.")
    if held_out := split.mated - split.enrolled:
        few = "a single image" if split.images == SINGLE else "images for a probe alone"
        lines.append(f"Few subjects have {few}, so {held_out:,} others are held out as strangers.")
    if split.mates_as_strangers:
        lines.append(
            "There are few strangers, so each enrolled subject is also one, to a gallery of the others."
        )
    for fpir in rates.ADVISED_FPIRS:
        if not rates.is_countable(fpir, split.strangers):
            strangers = round(1 / fpir)
            subjects = strangers if strangers <= STRANGERS_MIN else 2 * strangers  # Half are held out.
            leave_out(
                f"error rates and a threshold at an FPIR of {100 * fpir:g}%",
                f"{strangers:,} strangers, which any {subjects:,} subjects provide",
                sampled,
            )
    if split.mated < LINKED_MIN:
        leave_out("unlinkability", f"{LINKED_MIN} subjects with two images", split.mated)
    if fusion_split.mated < MATED_MIN:
        leave_out("fusion", f"{MATED_MIN} subjects with four images", fusion_split.mated)
    elif fusion_split.strangers < STRANGERS_MIN:
        leave_out(
            "the FNIR of fusion",
            f"{STRANGERS_MIN} subjects with two images",
            len(fusion_split.probes),
        )
    return lines
