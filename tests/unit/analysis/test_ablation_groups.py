"""Ablation groups, which are the Holm families of the tests against a base."""

from brainmgf.config.schema import Study
from brainmgf.config.variants import AvailableData, resolve_variants


def get_groups(*entries):
    study = Study.model_validate({"data": {"cohort": "simulated"}, "variants": list(entries)})
    variants, errors = resolve_variants(study, AvailableData(["fmri"], [], ["all"], 40))
    assert not errors
    return {variant.name: variant.ablation_group for variant in variants}


def test_variants_of_one_setting_share_a_group_regardless_of_level_names():
    entry = {"base": "gcn", "ablate": {"depth": {"n=1": 1, "deep": 4}, "hidden": [4]}}
    assert get_groups(entry) == {
        "gcn": None,
        "gcn[depth=n=1]": "gcn[depth]",
        "gcn[depth=deep]": "gcn[depth]",
        "gcn[hidden=4]": "gcn[hidden]",
    }


def test_variants_expanded_by_an_earlier_release_keep_their_group():
    entry = {"name": "gcn[depth=1]", "model": "mgf", "depth": 1, "compare_to": "gcn"}
    assert get_groups("gcn", entry) == {"gcn": None, "gcn[depth=1]": "gcn[depth]"}
