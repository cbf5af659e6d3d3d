"""One self-contained HTML page about a scored model."""

import base64
import io
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from ..architecture import Task
from ..pages.rendering import thumbnail
from ..support.score_notes import score_notes
from ..support.text import printable
from . import charts
from .metrics import bootstrap_f1, grouped_interval
from .scoring import Scored


def write_report(path: Path, scored: Scored, model: str, data: str) -> None:
    scorecard, groups = scored.scorecard, scored.split.groups
    summary, truth, predicted = scored.summary(), scorecard.class_ids("truth"), scorecard.class_ids("predicted")

    def names(ids: list[int]) -> str:
        return ", ".join(scorecard.classes[i] for i in ids) or "(none)"

    headlines = [("Accuracy", summary["accuracy"], summary["accuracy_interval"])]
    if scorecard.task is Task.SINGLE_LABEL and len(scorecard.classes) > 5:
        top5 = summary["top5_accuracy"]
        headlines.append(("Top-5 accuracy", top5, grouped_interval(top5, scorecard.count, groups)))
    headlines.append(("Macro F1", summary["f1"], bootstrap_f1(scorecard, groups)))
    confused = [(pair, count) for pair, count in charts.confusions(scorecard).most_common() if pair[0] != pair[1]][:12]
    labels = scored.confusion_classes
    templates = jinja2.Environment(loader=jinja2.PackageLoader("vitkit.evaluation", "."), autoescape=True)
    templates.filters.update(percent="{:.1%}".format, text=printable)
    page = templates.get_template("report.html.jinja").render(
        model=model,
        data=data,
        summary=summary,
        notes=score_notes(summary),
        multi_label=scorecard.task is Task.MULTI_LABEL,
        headlines=headlines,
        classes=sorted(summary["per_class"].items(), key=lambda item: (not item[1]["count"], item[1]["f1"])),
        confusion=_chart(charts.confusion(scorecard)),
        confused=[(labels[true], labels[said], count) for (true, said), count in confused],
        calibration=_chart(charts.calibration(scorecard)),
        mistakes=[
            (thumbnail(m.image), m.name, names(truth[m.place]), names(predicted[m.place]), m.confidence)
            for m in scored.mistakes
        ],
        skipped=scored.skipped,
    )
    path.write_text(page, "utf-8")


def _chart(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
