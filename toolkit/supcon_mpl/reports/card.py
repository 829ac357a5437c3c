"""The model card of an export: training data, results and limitations."""

from pathlib import Path

from jinja2 import Environment, PackageLoader

from supcon_mpl.common.console import print_warning
from supcon_mpl.common.tables import TextTable, escape_markdown, format_with_interval
from supcon_mpl.data.transforms.augment import compute_decoded_size
from supcon_mpl.evaluation.exposure import EXPOSURE_NAMES, NOT_LABELED, UNCERTAIN_EXPOSURE_NOTE
from supcon_mpl.evaluation.metrics import describe_unavailable_metrics
from supcon_mpl.evaluation.predictions import LEVELS
from supcon_mpl.evaluation.score_files import ScoreFiles
from supcon_mpl.evaluation.shortcuts import SHORTCUT_WARNING, UNRECORDED_SHORTCUTS_NOTE, describe_shortcuts
from supcon_mpl.inference.significance import get_undecided_reason
from supcon_mpl.models.statistics import STATISTICS_FILE
from supcon_mpl.models.store import DecisionThreshold, find_model, load_model
from supcon_mpl.reports.training_data import build_data_table


def render_model_card(run: Path, with_templates: bool, threshold: DecisionThreshold | None = None) -> str:
    model, files = load_model(run), ScoreFiles(run)
    settings, rows, summaries, evaluations = model.settings, [], [], []
    for evaluation in files.list_names():
        predictions, (name, _, split) = files.load_if_current(evaluation), evaluation.rsplit("-", 2)
        if predictions is None:
            print_warning(
                f"the model card omits {name} ({split}), which was scored with earlier weights; "
                f"evaluate {run} on it again"
            )
            continue
        evaluations.append(predictions)
        for domain in predictions.get_generators():
            domain_predictions = predictions.filter_fakes(predictions.domains == predictions.domains[domain])
            frame, video = (domain_predictions.get_scores(level).summarize_metrics() for level in LEVELS)
            metric_columns = [(frame, "auc"), (video, "auc"), (video, "balanced_accuracy")]
            for summary in (frame, video):
                unavailable = [entry for entry in summary["withheld"] if not entry["figure"].startswith("tpr")]
                summaries.append({"withheld": unavailable})
            rows.append(
                [
                    f"{name} (synthetic)" if predictions.synthetic.any() else name,
                    split,
                    predictions.domains[domain],
                    EXPOSURE_NAMES[predictions.met[domain]],
                    str(video["groups"]),
                    *(
                        format_with_interval(summary[metric], summary[f"{metric}_interval"])
                        for summary, metric in metric_columns
                    ),
                ]
            )
    header = ["set", "split", "generator", "exposure", "groups", "frame AUC", "video AUC", "video balanced accuracy"]
    has_uncertain_exposure = any(
        NOT_LABELED in predictions.met[predictions.get_generators()] for predictions in evaluations
    )
    test_shortcuts = (text for predictions in evaluations for text in predictions.shortcuts)
    templates = Environment(loader=PackageLoader(__package__, "."), keep_trailing_newline=True, trim_blocks=True)
    templates.filters["text"] = escape_markdown
    return templates.get_template("card.md").render(
        model=settings,
        threshold=threshold or settings.threshold,
        image_size=compute_decoded_size(settings.size),
        results=rows and TextTable("With 95% intervals over groups, for this one seed", header, rows).to_markdown(),
        unavailable_note=describe_unavailable_metrics(summaries),
        exposure_note=UNCERTAIN_EXPOSURE_NOTE if has_uncertain_exposure else None,
        data=build_data_table(settings).to_markdown() if settings.data else None,
        shortcut_warning=SHORTCUT_WARNING,
        shortcuts=describe_shortcuts(test_shortcuts, settings.shortcuts),
        unrecorded_note=None
        if all(len(predictions.weights) for predictions in evaluations)
        else UNRECORDED_SHORTCUTS_NOTE,
        undecided_reason=get_undecided_reason(model),
        with_templates=with_templates,
        has_statistics=(find_model(run) / STATISTICS_FILE).is_file(),
    )
