"""The model card of an exported model."""

from brainmgf.analysis.results import Results
from brainmgf.analysis.verdicts import Finding
from brainmgf.data.table.covariates import CovariateMetadata
from brainmgf.prediction.metadata import PredictorMetadata
from brainmgf.report.formats import escape_markdown
from brainmgf.report.setting_descriptions import describe_model
from brainmgf.tracking.manifest import ModalityMetadata

_USAGE_SECTIONS = """## Use

```sh
pip install -r requirements.txt
```

```python
import mlflow, pandas

model = mlflow.pyfunc.load_model("THIS DIRECTORY")
model.predict(pandas.read_csv("new.csv", dtype=str))
```

The table has a row for each recording, a column `participant`, and the columns above. A cell is a
path, absolute or from the working directory, or an array. Recordings far outside the study's are
rejected, unless you pass `params={"extrapolate": True}`.

## Limits

This is a research model, not a medical device. The score above is from the study's own participants,
and is usually lower at another site. Loading the model runs the Python in this directory. It has no
participant ids, so it cannot detect that a participant was in the study."""
_PRIVACY_NOTE = (
    "It holds weights and averages over groups, and no participant's label or recording.\n"
)
_DISCLOSURE_WARNING = "**Participants' recordings and labels may be recovered from it. Guard it as you would them.**\n"


def build_model_card(
    results: Results, metadata: PredictorMetadata, finding: Finding, discloses_data: bool
) -> str:
    escape, metric, estimate = escape_markdown, metadata.target.primary_metric, finding.estimate
    scores, validation = (
        results.get_scores(metadata.task, metadata.variant),
        results.manifest.validation,
    )
    task = "" if metadata.task == "all" else f", in the task {metadata.task}"
    confound = f" ({finding.confound} could account for the score)" if finding.confound else ""
    grouping = "one participant allowed in both training and test sets, which can inflate the score"
    if validation.group_by == "participant" and results.ground_truth.families is not None:
        grouping = "each family in one fold"
    elif validation.group_by:
        grouping = f"each {validation.group_by} in one fold"
    unit = "%" if metric.is_percentage else ""
    participant_count = len({*results.ground_truth.participant_ids[scores.rows]})
    allows_missing = metadata.keeps_gaps and len(metadata.inputs) > 1
    paragraphs = [
        f"# {escape(metadata.variant)}, from the study {escape(metadata.study)}",
        *(["**It was trained on simulated data.**"] if metadata.simulated else []),
        escape(
            f"It predicts {_describe_target(metadata)}{task}, as the mean of the {len(metadata.settings)} models "
            "that cross-validation selected. "
            + describe_model(results.manifest, [results.variants[metadata.variant]])
        ),
        "## Cross-validated score",
        escape(
            f"{metric.heading} {metric.format_value(estimate.value)}{unit} (95% interval "
            f"{metric.format_interval(estimate.low, estimate.high)}), on {len(scores.rows)} recordings of "
            f"{participant_count} participants, over {len(scores.folds)} test folds "
            f"with {grouping}. Verdict: {finding.verdict}{confound}."
        ),
        "## Inputs",
        "\n".join(
            f"- {escape(_describe_input(spec.options.column or m, results.manifest.modalities[m]))}"
            for m, spec in metadata.inputs.items()
        ),
        *(escape(_describe_covariate(covariate)) for covariate in metadata.covariates),
        *(["A recording may lack some of these."] if allows_missing else []),
        "data/predictor/predictor.json has the nodes' names in order, and the options for reading.",
        _USAGE_SECTIONS,
        _DISCLOSURE_WARNING if discloses_data else _PRIVACY_NOTE,
    ]
    return "\n\n".join(paragraphs)


def _describe_target(metadata: PredictorMetadata) -> str:
    if len(metadata.labels) == 2:
        return f"the probability of {metadata.labels[1]} as against {metadata.labels[0]}"
    if metadata.labels:
        return f"the probability of each of {', '.join(metadata.labels)}"
    return metadata.label_from or "a number"


def _describe_covariate(covariate: CovariateMetadata) -> str:
    kind = f"one of {', '.join(covariate.categories)}" if covariate.categories else "a number"
    other = "Anything else" if covariate.categories else "An empty cell"
    return f"The covariate {covariate.name} is {kind}. {other} gets the study's average."


def _describe_input(column: str, metadata: ModalityMetadata) -> str:
    if metadata.kind == "features":
        return f"{column}: a vector of {metadata.nodes} features."
    arrays = "a connectivity matrix" if metadata.matrix else "a time series"
    kind = {"eeg": "an EEG recording", "image": "an fMRI image"}.get(metadata.kind, arrays)
    steps = f" It is {'; '.join(metadata.steps)}." if metadata.steps else ""
    return f"{column}: {kind}, for {metadata.nodes} nodes.{steps}"
