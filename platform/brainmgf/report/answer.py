"""The answer: at most nine lines per task, each supported by a table."""

from typing import Any

import pandas as pd

from brainmgf.analysis.comparisons import find_comparison, find_single_modality_variants
from brainmgf.analysis.frames import Frames
from brainmgf.analysis.results import Results
from brainmgf.analysis.verdicts import Verdict
from brainmgf.errors import format_truncated_list
from brainmgf.report import prose
from brainmgf.report.band_power import CONNECTIVITY, list_band_power_comparisons
from brainmgf.report.columns import describe_column_warnings
from brainmgf.report.confounds import describe_joint_test, describe_site_differences
from brainmgf.report.tables import get_primary_comparisons
from brainmgf.stats.estimates import ALPHA


def build_answer(results: Results, frames: Frames, task: str) -> list[str]:
    return _AnswerBuilder(results, frames, task).build_lines()


def find_best_variants(results: Results, frames: Frames, task: str) -> list[str]:
    """Return the highest-scoring variants that use brain data, with ties at printed precision."""
    target, summary = results.target, frames["summary"]
    means = (
        summary[summary["task"] == task]
        .set_index("variant")[f"{target.primary_metric_name}_mean"]
        .dropna()
    )
    means = means[[results.variants[name].model_spec.uses_brain_data for name in means.index]]
    ranking_keys = means.sort_values(ascending=False, kind="stable").map(
        target.primary_metric.get_ranking_key
    )
    return list(ranking_keys.index[ranking_keys == ranking_keys.max()])


class _AnswerBuilder:
    def __init__(self, results: Results, frames: Frames, task: str) -> None:
        self.results, self.task, self.manifest = results, task, results.manifest
        self.metric = results.target.primary_metric
        self.primary_metric_name = results.target.primary_metric_name
        self.best_names = find_best_variants(results, frames, task)
        summary, comparisons, self.confounds = (
            table[table["task"] == task]
            for table in (
                frames["summary"],
                get_primary_comparisons(results, frames),
                frames["confounds"],
            )
        )
        self.rows: dict[str, dict[str, Any]] = summary.set_index("variant").to_dict("index")
        self.comparisons, self.added_values = (
            comparisons,
            frames["added"][frames["added"]["task"] == task],
        )

    def build_lines(self) -> list[str]:
        unfinished = [name for name, row in self.rows.items() if pd.isna(row["verdict"])]
        note = (
            unfinished
            and f"Unfinished or failed, and not counted here: {format_truncated_list(unfinished, 20)}."
        )
        if not self.best_names:
            return [
                self._describe_question(),
                note or "No variant that uses brain data has a score.",
            ]
        lines = [self._describe_question(), self._describe_best(), self._describe_verdict()]
        if self.rows[self.best_names[0]]["verdict"] == Verdict.CONFOUNDED:
            lines.insert(0, lines.pop())
        lines += [
            f"{self._describe_ranking()} {self._describe_added_value()}".strip(),
            self._compare_with_control(),
            self._compare_with_band_power(),
            self._compare_with_single_modality(),
            self._compare_with_mean_fusion(),
            note or "",
        ]
        return list(filter(None, lines))

    def _describe_question(self) -> str:
        rows = self.manifest.get_task_rows(self.task)
        participant_count = len({*self.results.ground_truth.participant_ids[rows]})
        line = f"Predicted: {prose.get_target_name(self.manifest)}, in {participant_count} participants"
        line += f" ({len(rows)} recordings)." if len(rows) > participant_count else "."
        pooled = [row["pooled"] for row in self.rows.values()]
        notes = (
            prose.describe_pooling(self.manifest, pooled),
            describe_column_warnings(self.manifest),
        )
        return " ".join(filter(None, [line, *notes]))

    def _describe_best(self) -> str:
        row = self.rows[self.best_names[0]]
        estimate = (
            row[f"{self.primary_metric_name}_{suffix}"] for suffix in ("mean", "low", "high")
        )
        tied = (
            f", tied with {format_truncated_list(self.best_names[1:])}"
            if self.best_names[1:]
            else ""
        )
        variant_count = sum(
            self.results.variants[name].model_spec.uses_brain_data for name in self.rows
        )
        caution = (
            " The highest of several scores tends to be optimistic." if variant_count > 1 else ""
        )
        subject = f"{self.best_names[0]}{self._describe_adjustment()}"
        return f"{subject} scored highest{tied}: {self._format_score(*estimate)}.{caution}"

    def _describe_adjustment(self) -> str:
        best = self.results.variants[self.best_names[0]]
        names = format_truncated_list(self.manifest.data.covariates, 10)
        if not self.manifest.covariates:
            return ""
        if best.adjustments and not best.always_adjusted:
            return f", adjusted for {names} where its search chose to,"
        return f", {'adjusted' if best.adjustments else 'not adjusted'} for {names},"

    def _describe_added_value(self) -> str:
        """Describe the gain over the covariates of the highest-scoring adjusted variant."""
        if not (name := self._find_highest_scoring(list(self.added_values["variant"]))):
            return ""
        row = self.added_values.set_index("variant").loc[name].to_dict()
        unit = "%" if self.metric.is_percentage else ""
        covariate_score = f"{self.metric.heading} {self.metric.format_value(row['alone'])}{unit}"
        outcome = "no gain from the brain was detected"
        if row["p_adjusted"] < ALPHA and row["difference"] > 0:
            outcome = "the brain adds to them"
            if pd.notna(row["confound"]):
                outcome = "that gain is confounded"
        change = f"Adding {name} changes that by"
        if row["alone"] < self.results.target.chance_level:
            change = f"With {name} added, the score differs from chance by"
        return f"The covariates alone give {covariate_score}. {change} {self._format_difference(row)}; {outcome}."

    def _describe_verdict(self) -> str:
        name = self.best_names[0]
        row = self.rows[name]
        joint_test = describe_joint_test(self.confounds[self.confounds["variant"] == name], name)
        if row["verdict"] == Verdict.CONFOUNDED:
            return self._describe_confounding(row["confound"], joint_test)
        test_name = "permutation " if row["test"] == "permutations" else ""
        p = f"adjusted {test_name}p {prose.format_p_value(row['p_adjusted'], '= ')}"
        if row["verdict"] == Verdict.ABOVE:
            sentences = (
                f"It is above chance ({p}).",
                self._explain_interval(row),
                joint_test,
                describe_site_differences(self.results, self.task, name),
            )
            line = " ".join(filter(None, sentences))
            line += self._describe_untested_columns()
        elif row["verdict"] == Verdict.BELOW:
            line = f"It is below chance (p {prose.format_p_value(row['p'], '= ')}): {self._explain_below_chance()}."
        else:
            line = f"No difference from chance was detected ({p}). {self._explain_interval(row)}"
            line = line.strip()
            above_chance = [n for n, row in self.rows.items() if row["verdict"] == Verdict.ABOVE]
            line += (
                f" Above chance, with a lower score: {format_truncated_list(above_chance)}."
                if above_chance
                else ""
            )
        below_chance = [n for n, row in self.rows.items() if row["verdict"] == Verdict.BELOW]
        if below_chance and name not in below_chance:
            line += f" Below chance: {format_truncated_list(below_chance)}; {self._explain_below_chance()}."
        return line

    def _explain_interval(self, row: dict[str, Any]) -> str:
        """Return why the interval disagrees with the verdict, if it does."""
        excludes_chance = row[f"{self.primary_metric_name}_low"] > self.results.target.chance_level
        if excludes_chance == (row["verdict"] == Verdict.ABOVE):
            return ""
        if excludes_chance and row["p"] <= ALPHA:
            return "Its interval does not allow for having tried several variants."
        start = f"Its interval {'excludes' if excludes_chance else 'includes'} chance"
        if row["test"] == "permutations":
            return (
                f"{start}, because it is a two-sided approximation by the jackknife; the one-sided "
                "permutation test needs no such approximation, and decides."
            )
        return (
            f"{start}, because the {self.metric.heading} also compares different participants; the "
            "test compares each participant's own recordings."
        )

    def _describe_confounding(self, columns: str, joint_test: str) -> str:
        is_single = ", " not in columns
        cause = joint_test or (
            f"{columns} {'determines' if is_single else 'each determine'} the label, so no model "
            "can show that it learnt anything else."
        )
        subject = columns if is_single else "one of these"
        line = f"{cause} The result is confounded."
        covariates = {*columns.split(", ")} & {*self.manifest.data.covariates}
        if covariates and self.results.variants[self.best_names[0]].adjustments:
            return (
                f"{line} Adjusting did not remove this: a model can recover a covariate from "
                "adjusted edges, especially from sparse ones or with adjust_on."
            )
        return f"{line} If {subject} follows from the label, list it under data.outcomes."

    def _describe_untested_columns(self) -> str:
        """Name the columns that predict the label, and whose values the manifest lacks."""
        names = [
            column_score.column
            for column_score in self.manifest.column_scores
            if column_score.task == self.task
            and column_score.column not in {*self.manifest.columns, *self.manifest.table}
            and column_score.score >= 0.6
        ]
        return (
            f" {format_truncated_list(names)} could be a confound: sweep again to test that."
            if names
            else ""
        )

    def _explain_below_chance(self) -> str:
        group = self.manifest.validation.group_by
        if group in ("participant", None):
            return "the predictions are inversely related to the target, which is no evidence of an effect"
        return f"the learnt association reverses on a held-out {group}"

    def _describe_ranking(self) -> str:
        row = self.rows[self.best_names[0]]
        if pd.isna(row["people_paired"]):
            return ""
        counts = f"{row['people_ranked_rightly']} of {row['people_paired']} participants"
        return f"It ranked a participant's own recordings correctly in {counts}."

    def _compare_with_control(self) -> str:
        variants = self.results.variants
        controls = [name for name in self.rows if variants[name].model_spec.role == "control"]
        controls = [name for name in controls if variants[name].model_spec.sees_edges]
        line = self._compare_variants(
            network := self._find_main_network(), controls, "the best control"
        )
        is_holdout = self.manifest.validation.inner_folds == 1
        if line and network and is_holdout and not variants[network].carries_prior:
            line += (
                f" With inner_folds: 1, the paper's protocol, {network} was trained on about four "
                "fifths of the control's training set."
            )
        return line

    def _compare_with_band_power(self) -> str:
        rows = list_band_power_comparisons(self.results, self.comparisons, self.task)
        if not (rows := [row for row in rows if row["inputs"] == CONNECTIVITY]):
            return ""
        test = max(
            rows, key=lambda row: self.rows[row["variant"]][f"{self.primary_metric_name}_mean"]
        )
        outcome = "Connectivity did not beat band power: no difference was detected"
        if test["p_adjusted"] < ALPHA and test["difference"] > 0:
            outcome = "Connectivity beat band power"
        elif test["p_adjusted"] < ALPHA:
            outcome = "Connectivity did not beat band power, which scored higher"
        return (
            f"{outcome}. {test['variant']}, the best on connectivity alone, against "
            f"{test['reference']}: {self._format_difference(test)}."
        )

    def _compare_with_single_modality(self) -> str:
        if not (name := self._find_main_network()):
            return ""
        single_modality_names = find_single_modality_variants(self.results, self.task, name)
        return self._compare_variants(
            name, single_modality_names, "the better single modality", "Fusion: "
        )

    def _compare_with_mean_fusion(self) -> str:
        if not (name := self._find_main_network()):
            return ""
        gated = self.results.variants[name]
        ungated = [
            other.name
            for other in map(self.results.variants.__getitem__, self.rows)
            if gated.fixed.get("fusion") == "gate"
            and other.modalities == gated.modalities
            and other.fixed == gated.fixed | {"fusion": "mean"}
        ]
        return self._compare_variants(name, ungated, "the same without a gate", "The gate: ")

    def _find_main_network(self) -> str | None:
        """Return the study's reference, or else the highest-scoring variant that is not a control."""
        if self.manifest.reference in self.rows:
            return self.manifest.reference
        variants = self.results.variants
        return self._find_highest_scoring(
            [n for n in self.rows if variants[n].model_spec.role in ("network", "user")]
        )

    def _find_highest_scoring(self, names: list[str]) -> str | None:
        scores = pd.Series(
            {name: self.rows[name][f"{self.primary_metric_name}_mean"] for name in names}
        )
        return scores.dropna().idxmax() if scores.count() else None

    def _compare_variants(
        self, name: str | None, candidates: list[str], description: str, topic: str = ""
    ) -> str:
        reference = self._find_highest_scoring([other for other in candidates if other != name])
        if not (
            name and reference and (test := find_comparison(self.comparisons, name, reference))
        ):
            return ""
        difference = self._format_difference(test)
        if test["people"] < max(self.rows[variant]["people"] for variant in (name, reference)):
            difference += f" in the {test['people']} participants whom both scored"
        outcome = "no difference was detected"
        if test["p_adjusted"] < ALPHA:
            outcome = f"{name if test['difference'] > 0 else reference} is better"
        return f"{topic}{name} against {reference}, {description}: {difference}; {outcome}."

    def _format_difference(self, test: dict[str, Any]) -> str:
        unit = " points" if self.metric.is_percentage else ""
        return (
            f"{self.metric.format_value(test['difference'], '+')}{unit} (95% interval "
            f"{self.metric.format_interval(test['low'], test['high'], '+')}, adjusted p "
            f"{prose.format_p_value(test['p_adjusted'], '= ')})"
        )

    def _format_score(self, value: float, low: float, high: float) -> str:
        unit = "%" if self.metric.is_percentage and pd.notna(value) else ""
        interval = f"95% interval {self.metric.format_interval(low, high)}"
        return f"{self.metric.heading} {self.metric.format_value(value)}{unit} ({interval})"
