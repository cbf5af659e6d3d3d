"""How well a model scored, stored beside its card. run.json has this too, but holds paths, and so stays at home."""

from dataclasses import asdict, dataclass
from pathlib import Path

from ..repository import find_file, read_json
from ..results.scores import Errors, FalseAlarms, Scores
from ..support.outputs import write_json
from ..support.ownership import RUN_FILE, SCORES_FILE, was_trained_further
from .card_text import Card, card_metadata

_SCORED_ON = {
    "cross-validation": "{:,} training photos, each scored by a fit that had not seen it",
    "held out": "{:,} photos held out from its training data",
    "validation": "{:,} validation photos",
}


@dataclass(frozen=True)
class StoredScores:
    """They are published, so they hold nothing that the card does not say."""

    accuracy: float | None  # None for a regression, and with no defects to score. The notes then say what is known.
    accuracy_interval: list[float] | None = None
    plain_head_accuracy: float | None = None  # on the same images, if the model has a summary head
    scored_on: str = "the photos that it was scored on"
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, scores: Scores) -> "StoredScores":
        scored_on = _SCORED_ON[scores.basis.scored_by or "validation"].format(scores.count)
        interval, notes = list(scores.accuracy_interval), (*scores.notes(), *scores.caveats())
        return cls(scores.accuracy, interval, scores.plain_head_accuracy, scored_on, notes)

    @classmethod
    def in_words(cls, scores: Errors | FalseAlarms) -> "StoredScores":
        headline = [f"It had a {scores.headline()}."] if isinstance(scores, Errors) else []
        return cls(None, notes=(*headline, *scores.notes()))

    @classmethod
    def of_model(cls, source: str | Path) -> "StoredScores | None":
        """Before 0.4 a folder had them only in run.json, and a pushed model only in its card's metadata."""
        if file := find_file(source, SCORES_FILE):
            return cls._read(file)
        record = find_file(source, RUN_FILE)
        results = read_json(record).get("results") if record else None
        if not results:
            return cls._of_metadata(source)
        scores = Scores.of_record(results)
        return cls.of(scores) if scores else None

    def save(self, folder: Path) -> None:
        write_json(folder / SCORES_FILE, asdict(self))

    @classmethod
    def _read(cls, file: Path) -> "StoredScores":
        stored = read_json(file)
        try:
            accuracy, interval, plain = stored["accuracy"], stored["accuracy_interval"], stored["plain_head_accuracy"]
            return cls(
                None if accuracy is None else float(accuracy),
                None if interval is None else [float(end) for end in interval],
                None if plain is None else float(plain),
                str(stored["scored_on"]),
                tuple(map(str, stored["notes"])),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{file} is damaged ({error!r}); restore or delete it") from None

    @classmethod
    def _of_metadata(cls, source: str | Path) -> "StoredScores | None":
        """The first result is the run's own. A card that a person has rewritten may state none."""
        try:
            card = Card(card_metadata(source), "")
            stated = {metric["type"]: metric["value"] for metric in card.results[0]["metrics"]}
            accuracy = float(stated["accuracy"])
            scores = cls(accuracy, notes=("Its card says how that was measured.",))
            return scores if "vitkit" in card.metadata["tags"] and 0 <= accuracy <= 1 else None
        except (LookupError, TypeError, ValueError):
            return None


def copy_scores(source: str | Path, folder: Path) -> None:
    """For a copy of the model that gives the same answers."""
    scores = StoredScores.of_model(source)
    if scores and not was_trained_further(source):
        scores.save(folder)
