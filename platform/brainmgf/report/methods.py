"""A paper's methods section, generated from a study's stored metadata, and its references.

To add a sentence, write a generator and decorate it with `@register_sentences`. A key of
references.yaml in its text, such as (Holm 1979), adds that work to the reference list.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, get_args

from ruamel.yaml import YAML

from brainmgf.analysis.frames import Frames
from brainmgf.analysis.results import Results
from brainmgf.config.schema import Range
from brainmgf.data.readers.signal import format_bands
from brainmgf.report import prose
from brainmgf.report.columns import describe_families
from brainmgf.report.confounds import describe_confound_methods
from brainmgf.report.covariates import describe_covariate_methods
from brainmgf.report.prose import format_list
from brainmgf.report.setting_descriptions import (
    describe_differences,
    describe_model,
    describe_settings,
)
from brainmgf.stats.estimates import ALPHA
from brainmgf.tracking.manifest import Manifest, ModalityMetadata, VariantMetadata

Section = Literal["Data", "Connectivity", "Models", "Validation", "Statistics", "Interpretation"]
SentenceWriter = Callable[[Results, Frames], Iterator[str]]

_SECTION_WRITERS: dict[Section, list[SentenceWriter]] = {
    section: [] for section in get_args(Section)
}
_PARAGRAPH_BREAK = "\n"  # yield it to start a paragraph
_MAX_LISTED_REASONS = 4


def register_sentences(section: Section) -> Callable[[SentenceWriter], SentenceWriter]:
    """Return a decorator that appends a sentence generator to `section`, in definition order."""

    def register(writer: SentenceWriter) -> SentenceWriter:
        _SECTION_WRITERS[section].append(writer)
        return writer

    return register


def build_methods(results: Results, frames: Frames) -> dict[str, list[str]]:
    """Return the paragraphs of each section."""
    sections: dict[str, list[str]] = {}
    for section, writers in _SECTION_WRITERS.items():
        text = " ".join(
            filter(None, (sentence for write in writers for sentence in write(results, frames)))
        )
        if paragraphs := [
            paragraph.strip() for paragraph in text.split(_PARAGRAPH_BREAK) if paragraph.strip()
        ]:
            sections[section] = paragraphs
    return sections


def find_references(text: str) -> list[str]:
    """Return the works that `text` cites, sorted by first author."""
    references = YAML(typ="safe").load(
        Path(__file__).with_name("references.yaml").read_text("utf-8")
    )
    return sorted(work for key, work in references.items() if key in text)


@register_sentences("Data")
def _describe_cohort(results: Results, _: Frames) -> Iterator[str]:
    manifest = results.manifest
    yield prose.format_banner(manifest).strip()
    if where := manifest.data.where:
        conditions = (
            f"{column} was {_format_condition(condition)}" for column, condition in where.items()
        )
        yield f"We kept the recordings whose {' and whose '.join(conditions)}."
    for task in manifest.tasks:
        rows = manifest.get_task_rows(task)
        participant_count = len({*manifest.ground_truth.participant_ids[rows]})
        opening = "We analysed" if task == "all" else f"For {task}, we analysed"
        distribution = prose.describe_target_distribution(manifest, task)
        yield f"{opening} {len(rows)} recordings of {participant_count} participants ({distribution})."
    if len(manifest.tasks) > 1:
        yield "Each task was modelled separately."
    if exclusions := manifest.left_out:
        reasons = Counter(recording.reason for recording in exclusions)
        counts = "; ".join(f"{reason}: {count}" for reason, count in reasons.items())
        details = f" ({counts})" if len(reasons) <= _MAX_LISTED_REASONS else ""
        count = (
            "One more recording was"
            if len(exclusions) == 1
            else f"Another {len(exclusions)} recordings were"
        )
        yield f"{count} excluded{details}."


@register_sentences("Data")
def _describe_target(results: Results, _: Frames) -> Iterator[str]:
    labels = results.manifest.labels
    if len(labels) == 2:
        yield f"The models distinguished {labels[1]}, the positive label, from {labels[0]}."
    elif labels:
        yield f"The models distinguished the {len(labels)} labels {format_list(labels)}."
    else:
        target_name = prose.get_target_name(results.manifest)
        yield f"The models predicted {target_name} as a number, and errors are given in its own units."


@register_sentences("Data")
def _describe_missing_modalities(results: Results, _: Frames) -> Iterator[str]:
    modalities = results.manifest.modalities.items()
    if missing_counts := [
        f"{len(metadata.lacking)} lacked {name}"
        for name, metadata in modalities
        if metadata.lacking
    ]:
        yield (
            f"Of the recordings analysed, {format_list(missing_counts)}. Each model was trained and tested on those "
            "that had any of its modalities, and two models were compared on the participants whom both scored."
        )


@register_sentences("Connectivity")
def _describe_preprocessing(results: Results, _: Frames) -> Iterator[str]:
    modalities = {m: f for m, f in results.manifest.modalities.items() if f.kind != "features"}
    for name, metadata in modalities.items():
        steps = _list_preprocessing_steps(metadata)
        processing = "; ".join(steps) if any("," in step for step in steps) else format_list(steps)
        processing = processing and f"were {processing}. They "
        yield f"The {name} {_get_input_noun(metadata)} {processing}gave graphs of {metadata.nodes} nodes."
        if re.search(r"(?i)schaefer|^1?7Networks_", " ".join([metadata.node_names[0], *steps])):
            yield "These were the parcels of the Schaefer atlas (Schaefer et al. 2018)."
    if series := [name for name, metadata in modalities.items() if not metadata.matrix]:
        yield (
            f"For {format_list(series)}, we took each recording's Pearson correlations, and its partial "
            "correlations from the inverse of the shrunk covariance of the z-scored signals (Ledoit "
            "and Wolf 2004)."
        )
    if matrices := [name for name, metadata in modalities.items() if metadata.matrix]:
        yield f"For {format_list(matrices)}, every model read these connectivity values."


@register_sentences("Connectivity")
def _describe_features(results: Results, _: Frames) -> Iterator[str]:
    for name, metadata in results.manifest.modalities.items():
        if metadata.kind == "features":
            yield (
                f"For {name}, each recording had {metadata.nodes} features, which were z-scored with "
                "the mean and standard deviation of each fold's training set."
            )
        variants = results.variants.values()
        readers = [v.name for v in variants if v.model_spec.uses_power and name in v.modalities]
        if metadata.bands and readers:
            yield (
                f"For {format_list(readers)}, the {name} recordings were also split by zero-phase FIR "
                f"filters into the bands {format_bands(metadata.bands)}, and we took each band's "
                "covariance between channels, whose diagonal is the band power."
            )


@register_sentences("Connectivity")
def _describe_adjustment(results: Results, _: Frames) -> Iterator[str]:
    yield _PARAGRAPH_BREAK
    yield from describe_covariate_methods(results.manifest)


@register_sentences("Models")
def _describe_models(results: Results, _: Frames) -> Iterator[str]:
    manifest, by_model = results.manifest, defaultdict(list)
    for variant in manifest.variants:
        by_model[variant.model, variant.version].append(variant)
    for variants in by_model.values():
        yield describe_model(manifest, variants)
        first = next((v for v in variants if v.name == manifest.reference), variants[0])
        if first.model_spec.role != "chance" and first.model_spec.sees_edges:
            described = [first]
            yield from _describe_variant(manifest, first)
            for variant in (variant for variant in variants if variant is not first):
                base = next(
                    (other for other in described if other.name == variant.compare_to), first
                )
                yield _describe_variant_changes(manifest, variant, base)
                described.append(variant)
        yield _PARAGRAPH_BREAK


@register_sentences("Models")
def _describe_training(results: Results, _: Frames) -> Iterator[str]:
    trained = [v for v in results.variants.values() if v.model_spec.trained]
    if not trained:
        return
    yield f"Networks were trained with Adam (Kingma and Ba 2015) on the {results.target.report_terms.loss}."
    if early_stopped := [variant.name for variant in trained if not variant.carries_prior]:
        subject = "They" if len(early_stopped) == len(trained) else format_list(early_stopped)
        has_stop_on = any("stop_on" in variant.fixed | variant.space for variant in trained)
        epoch = (
            "best epoch on the validation recordings"
            if has_stop_on
            else "epoch of lowest validation loss"
        )
        yield f"{subject} kept the weights of the {epoch}."


@register_sentences("Validation")
def _describe_splits(results: Results, _: Frames) -> Iterator[str]:
    validation = results.manifest.validation
    scheme = prose.describe_outer_splits(results.manifest)
    yield f"We used {scheme[0].lower()}{scheme[1:]} (seed {validation.seed})."
    if not results.target.class_count and validation.folds != "leave_one_out":
        yield "Folds were stratified on the rank of the target."
    yield (
        "Every model had the same folds, and all fitting and model selection used only a fold's training set."
    )
    if any(variant.space or not variant.carries_prior for variant in results.variants.values()):
        yield prose.describe_inner_splits(results.manifest)


@register_sentences("Validation")
def _describe_search(results: Results, _: Frames) -> Iterator[str]:
    manifest = results.manifest
    if any(variant.space for variant in manifest.variants):
        yield prose.describe_search(manifest, list(results.variants))
        if manifest.search.method == "tpe":
            yield (
                "TPE is the tree-structured Parzen estimator (Bergstra et al. 2011), as Optuna "
                "implements it (Akiba et al. 2019)."
            )
        if any(fold.default_index is not None for fold in results.folds if fold.variant.space):
            yield (
                "The untuned settings were among the candidates, and their test score is reported "
                "beside that of the search."
            )
        if any(len(variant.space) > 1 for variant in manifest.variants):
            yield (
                "The importance of each setting was estimated by PED-ANOVA (Watanabe et al. 2023), "
                "from the candidates' validation ranks within each outer fold."
            )


@register_sentences("Validation")
def _describe_factorials(results: Results, frames: Frames) -> Iterator[str]:
    for base, factors in dict.fromkeys(
        (variant.cell.of, tuple(variant.cell.levels))
        for variant in results.variants.values()
        if variant.cell
    ):
        yield f"For {base}, every combination of the values of {format_list(factors)} was trained."
    if len(frames["effects"]):
        yield (
            "A main effect is the difference from a factor's first value, averaged over the other "
            "factors, and an interaction is a difference between such differences."
        )


@register_sentences("Statistics")
def _describe_scoring(results: Results, frames: Frames) -> Iterator[str]:
    yield f"The primary measure was {results.target.report_terms.primary}."
    summary = frames["summary"].dropna(subset="pooled")
    names = [
        row["variant"] + ("" if row["task"] == "all" else f" ({row['task']})")
        for row in summary[summary["pooled"] != "none"].to_dict("records")
    ]
    pooling = prose.describe_pooling(results.manifest, list(summary["pooled"]))
    if 0 < len(names) < len(summary):
        yield f"Scores are means over the test folds, except for {format_list(names)}."
    yield pooling or "Scores are means over the test folds."
    yield prose.describe_threshold(results.manifest)


@register_sentences("Statistics")
def _describe_tests(results: Results, frames: Frames) -> Iterator[str]:
    units = prose.get_unit_name(results.ground_truth)
    yield (
        "The 95% intervals and two-sided p-values of scores, and of paired differences between models, "
        f"came from the jackknife over {units} (Efron and Stein 1981): each was dropped in turn "
        "from all folds and repeats. That variance was doubled, because each also helped to "
        "train the other folds' models, and referred to Student's t with one degree of freedom fewer "
        f"than there were {units}. Single scores were taken on the arcsine scale, and none was given a "
        "narrower interval or a smaller p than an exact binomial test of a perfect score would give."
    )
    if (frames["summary"]["test"] == "paired").any():
        yield (
            "For participants with several labels, the test against chance used the ROC-AUC of the "
            "logits less each participant's mean. Where only some had several, it shared the level "
            "with the overall test in that proportion."
        )
    yield (
        "Within each question (against chance, against each control or the reference, and each ablated "
        f"setting), p-values were adjusted by Holm's method (Holm 1979), at a level of {ALPHA}. "
        "Intervals were not adjusted."
    )


@register_sentences("Validation")
def _describe_families(results: Results, _: Frames) -> Iterator[str]:
    return describe_families(results.manifest)


@register_sentences("Validation")
def _describe_learning_curve(results: Results, _: Frames) -> Iterator[str]:
    if fractions := results.manifest.validation.subsample_fractions:
        percentages = format_list(f"{fraction:.0%}" for fraction in fractions)
        yield (
            f"For a learning curve, every variant was retrained on {percentages} of each training set's "
            "participants, in nested stratified subsets, and scored on the same test folds."
        )


@register_sentences("Statistics")
def _describe_permutations(results: Results, frames: Frames) -> Iterator[str]:
    validation, table = results.manifest.validation, frames["permutations"]
    if table.empty:
        return
    block = f" of the same {validation.permute_within}" if validation.permute_within else ""
    if any(metadata.lacking for metadata in results.manifest.modalities.values()):
        block += " who had the same modalities"
    qualifier = "otherwise " if results.target.class_count else ""
    yield (
        f"For {format_list(table['variant'].unique())}, the whole procedure was repeated on "
        f"{validation.permutations} permutations of the target, within a participant who had several "
        f"values and {qualifier}between participants{block}. The one-sided p was (1 + k) / (1 + N), where k of N "
        "permutations scored as high, adjusted by the step-down maximum (Westfall and Young 1993)."
    )
    batched = (e for e in results.manifest.permutations if len(e.keys) < validation.permutations)
    if batched_names := dict.fromkeys(entry.variant for entry in batched):
        yield f"The permutations of {format_list(batched_names)} kept the folds of the true labels."
    if (frames["summary"]["test"] == "permutations").any():
        yield "It replaced the jackknife's p in the test against chance."


@register_sentences("Statistics")
def _describe_confounds(results: Results, frames: Frames) -> Iterator[str]:
    manifest = results.manifest
    yield from describe_confound_methods(manifest, frames["confounds"])
    if outcomes := manifest.data.outcomes:
        yield f"We did not test {format_list(outcomes, 'or')}, as following from the target."


@register_sentences("Statistics")
def _describe_added_value(_: Results, frames: Frames) -> Iterator[str]:
    if len(frames["added"]):
        yield (
            "To find what the brain adds to the covariates, an adjusted model's prediction was added "
            "to theirs (as logits for labels, with the training set's baseline counted once), and the "
            "sum was compared with theirs alone, or with chance where that was higher."
        )


@register_sentences("Interpretation")
def _describe_explanations(results: Results, frames: Frames) -> Iterator[str]:
    if len(frames["gates"]):
        yield (
            "In each fold, gate weights that varied over the test recordings were compared with uniform weights "
            "by the Wilcoxon signed-rank test, and each modality was in turn replaced by its training "
            f"mean, to find the {results.target.primary_metric.heading} that was lost."
        )
    if len(frames.get("edges", ())):
        method = "the gradient times its difference from the training mean"
        if results.manifest.attribution_method == "integrated_gradients":
            method = "integrated gradients from the training mean (Sundararajan et al. 2017)"
        yield (
            f"An edge's contribution was its share of {results.target.report_terms.contrast}, found by "
            f"{method} and averaged over folds."
        )


def _format_condition(condition: Range | list[str]) -> str:
    if not isinstance(condition, Range):
        return format_list(condition, "or")
    if condition.low is not None and condition.high is not None:
        return f"from {condition.low:g} to {condition.high:g}"
    if condition.low is not None:
        return f"at least {condition.low:g}"
    return "given" if condition.high is None else f"at most {condition.high:g}"


def _get_input_noun(metadata: ModalityMetadata) -> str:
    array_noun = "connectivity matrices" if metadata.matrix else "time series"
    return {"eeg": "recordings", "image": "images"}.get(metadata.kind, array_noun)


def _list_preprocessing_steps(metadata: ModalityMetadata) -> list[str]:
    steps = list(metadata.steps)
    if crop := metadata.options.get("crop"):
        unit = "samples" if metadata.kind == "series" else "s"
        end = "the end" if crop[1] is None else f"{crop[1]:g} {unit}"
        steps.insert(0, f"cropped from {crop[0] or 0:g} {unit} to {end}")
    return steps


def _describe_variant(manifest: Manifest, variant: VariantMetadata) -> Iterator[str]:
    restriction = _format_task_restriction(manifest, variant)
    yield f"The model {variant.name}{restriction} read {format_list(variant.modalities)}."
    yield from describe_settings(manifest, variant)


def _describe_variant_changes(
    manifest: Manifest, variant: VariantMetadata, base: VariantMetadata
) -> str:
    changes = describe_differences(manifest, variant, base)
    clauses = []
    if variant.modalities != base.modalities:
        qualifier = " alone" if {*variant.modalities} < {*base.modalities} else ""
        clauses.append(f"read {format_list(variant.modalities)}{qualifier}")
    if changes:
        clauses.append(f"had {format_list(changes)}")
    exception = f", except that it {' and '.join(clauses)}" if clauses else ""
    restriction = _format_task_restriction(manifest, variant)
    return f"The model {variant.name}{restriction} was as {base.name}{exception}."


def _format_task_restriction(manifest: Manifest, variant: VariantMetadata) -> str:
    return (
        "" if {*variant.tasks} == {*manifest.tasks} else f" (for {format_list(variant.tasks)} only)"
    )
