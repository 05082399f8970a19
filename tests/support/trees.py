"""Miniature PsiConnect and BIDS trees: real names, structs, decoys and gaps; simulated signals."""

import json

import mne
import nibabel
import numpy as np
import pandas as pd
import scipy.io
from nilearn.maskers import NiftiLabelsMasker

from brainmgf.config.schema import Modality
from brainmgf.data.graphs.cache import load_graphs
from support.helpers import simulate_series

AFFINE = nibabel.affines.from_matvec(np.eye(3) * 12, [-42, -60, -20])
LABELS = np.arange(1, 9).reshape(2, 2, 2).repeat(4, 0).repeat(4, 1).repeat(3, 2).astype("float32")
CHANNELS = ["FP1", "Fz", "F3", "Cz", "Pz", "O1", "Fp2", "Iz"]


def create_parents(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def load_graph_or_error(path, **options):
    loaded = load_graphs([(path, Modality(**options))])
    return loaded.graphs.get(0) or loaded.errors[0]


def write_atlas(directory):
    names = [f"7Networks_{'LR'[i // 4]}H_{['Default', 'Vis'][i % 2]}_{i + 1}" for i in range(8)]
    pd.DataFrame({"index": range(1, 9), "name": names}).to_csv(
        directory / "atlas.tsv", sep="\t", index=False
    )
    nibabel.save(nibabel.Nifti1Image(LABELS, AFFINE), directory / "atlas.nii.gz")
    return directory / "atlas.nii.gz"


def simulate_bold(seed, coupling=1, volumes=60, empty=0):
    rng = np.random.default_rng(seed)
    values = simulate_series(rng, 8, coupling, volumes).T[LABELS.astype(int) - 1]
    values += 50 + rng.normal(size=values.shape)
    values[..., :empty] = 0
    return nibabel.Nifti1Image(values.astype("float32"), AFFINE)


def compute_masker_pearson(image, atlas, mask=None, **transform_options):
    masker = NiftiLabelsMasker(
        str(atlas),
        mask_img=mask,
        standardize="zscore_sample",
        high_pass=0.01,
        low_pass=0.1,
        t_r=2,
        dtype="float64",
    )
    return np.corrcoef(masker.fit_transform(image, **transform_options).T)


def write_confounds(path, volumes):
    names = [f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"]
    names = [
        name + suffix
        for name in names
        for suffix in ("", "_derivative1", "_power2", "_derivative1_power2")
    ]
    table = pd.DataFrame(
        np.random.default_rng(0).normal(size=(volumes, 26)), columns=[*names, "csf", "white_matter"]
    )
    table[["framewise_displacement", "std_dvars"]] = 0.1
    table.loc[0, table.columns.str.contains("derivative")] = np.nan
    table.to_csv(path, sep="\t", index=False, na_rep="n/a")


def write_psiconnect_tree(root, participant_count=10):
    """The first participant has no second session, and the second has no second EEG."""
    rows = [
        f"sub-PC{participant + 1:03}\t{30 + participant}\t0.25\n"
        for participant in range(participant_count)
    ]
    create_parents(root / "participants.tsv").write_text(
        "participant_id\tage\tdose_mg_per_kg\n" + "".join(rows)
    )
    for seed, (participant, dose, task_index) in enumerate(np.ndindex(participant_count, 2, 3)):
        if (participant, dose) == (0, 1):
            continue
        sub = f"sub-PC{participant + 1:03}"
        ses = f"ses-0{dose + 1}"
        task = ["rest", "meditation", "music"][task_index]
        stem = f"{sub}_{ses}_task-{task}"
        eeg = root / "derivatives/EEG/cleaned_RELAX/FieldTrip_format"
        func = root / f"derivatives/tedana-0.0.12-GLM/{sub}/{ses}/func/task-{task}"
        image = create_parents(
            func / f"{stem}_run-1_space-MNI152NLin2009cAsym_desc-optcomGLM_bold.nii.gz"
        )
        if task == "music":  # not downloaded
            image.symlink_to("../../.git/annex/objects/Xx/MD5E-s1--0.nii.gz")
        else:
            nibabel.save(simulate_bold(seed, 3 * dose, 120, empty=5), image)
        if (participant, dose) != (1, 1):
            trial = np.empty((1, 1), object)
            trial[0, 0] = simulate_series(
                np.random.default_rng(seed), 8, dose, 1000 + 10 * participant
            ).T.astype("float32")
            struct = {
                "trial": trial,
                "label": np.array(CHANNELS, object),
                "fsample": 500.0,
                "cfg": {"version": "x"},
            }
            scipy.io.savemat(create_parents(eeg / f"{stem}_Clean-ft.mat"), {"ftData": struct})
        for decoy in [
            *(
                func / "mask.nii",
                func / "beta_0001.nii",
                func / f"{stem}_run-1_desc-optcomGLM_fsLR_32k.mat",
            ),
            eeg / "FFT" / f"{stem}_Clean-ft.mat",
            root / sub / ses / "eeg" / f"{sub}_{ses}_task-series_eeg.vhdr",
            root / sub / ses / "func" / f"{stem}_run-1_echo-1_bold.nii.gz",
        ]:
            create_parents(decoy).write_text("decoy")
    return root


def write_bids_tree(root, pipeline, participant_count=18):
    """Odd participants are patients. The last has no EEG, and the one before is in neither group."""
    groups = [
        ["control", "patient"][participant % 2] for participant in range(participant_count - 2)
    ] + [
        "relative",
        "patient",
    ]
    rows = [
        f"{'Sub' if participant == 2 else 'sub'}-{participant:02}\t{group}\n"
        for participant, group in enumerate(groups)
    ]
    create_parents(root / "participants.tsv").write_text("participant_id\tgroup\n" + "".join(rows))
    for participant in range(participant_count):
        sub, rng = f"sub-{participant:02}", np.random.default_rng(participant)
        func, stem = root / "derivatives" / pipeline / sub / "func", f"{sub}_task-rest"
        create_parents(root / sub / "func" / f"{stem}_bold.nii.gz").write_text("decoy")
        create_parents(root / sub / "eeg" / f"{stem}_eeg.edf").write_text("decoy")
        if pipeline == "fmriprep":
            name = f"{stem}_space-MNI152NLin2009cAsym_res-2_desc-preproc_bold"
            nibabel.save(
                simulate_bold(participant, 3 * (participant % 2), 200),
                create_parents(func / f"{name}.nii.gz"),
            )
            (func / f"{name}.json").write_text(json.dumps({"RepetitionTime": 2}))
            write_confounds(func / f"{stem}_desc-confounds_timeseries.tsv", 200)
            for decoy in (
                "space-T1w_desc-preproc_bold",
                "space-MNI152NLin2009cAsym_res-2_boldref",
                "space-MNI152NLin6Asym_desc-preproc_bold",
            ):
                (func / f"{stem}_{decoy}.nii.gz").write_text("decoy")
        else:
            for atlas, nodes in (("Glasser", 10), ("Gordon", 12)):
                table = pd.DataFrame(
                    simulate_series(rng, nodes, participant % 2),
                    columns=[f"{atlas}_{i}" for i in range(nodes)],
                )
                table.iloc[:, -1] *= np.nan if participant == 4 else 1
                name = f"{stem}_space-MNI152NLin6Asym_seg-{atlas}_stat"
                table.to_csv(
                    create_parents(func / f"{name}-mean_timeseries.tsv"),
                    sep="\t",
                    index=False,
                    na_rep="n/a",
                )
                (func / f"{name}-pearsoncorrelation_relmat.tsv").write_text("decoy")
        if participant < participant_count - 1:
            raw = mne.io.RawArray(
                simulate_series(rng, 8, participant % 2, 500).T,
                mne.create_info(CHANNELS, 100, "eeg"),
                verbose="error",
            )
            raw.save(
                create_parents(
                    root / f"derivatives/mne-bids-pipeline/{sub}/eeg/{stem}_proc-clean_raw.fif"
                ),
                verbose="error",
            )
    return root
