"""Time full-size recordings to graphs, against an MNE and nilearn baseline in two processes."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from common import measure_process, print_row

RECORDING_COUNTS = {"eeg": 24, "fmri": 4}


def write_eeg(path: Path, seed: int) -> None:
    """Write 64 channels for 300 s at 500 Hz."""
    import mne

    rng = np.random.default_rng(seed)
    names = mne.channels.make_standard_montage("biosemi64").ch_names
    values = (rng.normal(size=(64, 64)) / 8 + np.eye(64)) @ rng.normal(size=(64, 150_000)) * 1e-5
    mne.io.RawArray(values, mne.create_info(names, 500, "eeg"), verbose="error").export(
        path, verbose="error"
    )


def write_image(path: Path, seed: int, atlas_path: Path) -> None:
    """Write 500 float32 volumes at 2 mm, zero outside the brain."""
    import nibabel
    from scipy.ndimage import binary_dilation

    image, rng = nibabel.load(atlas_path), np.random.default_rng(seed)
    labels = np.asarray(image.dataobj).astype(int)
    brain_mask = binary_dilation(labels > 0, iterations=3)
    values = np.zeros((*labels.shape, 500), "f4", "F")
    for volume in range(500):
        signal = rng.normal(size=labels.max() + 1)[labels[brain_mask]] + rng.normal()
        values[..., volume][brain_mask] = signal + rng.normal(size=len(signal))
    nibabel.save(nibabel.Nifti1Image(values, image.affine), path)


def read_with_baseline(path: Path, atlas_path: Path) -> np.ndarray:
    from nilearn.connectome import ConnectivityMeasure

    warnings.simplefilter("ignore")
    if path.suffix == ".edf":
        import mne

        channel_order = mne.channels.make_standard_montage("colin27_1005").ch_names
        raw = mne.io.read_raw(path, verbose="error")
        raw.load_data(verbose="error").filter(1, 45, h_trans_bandwidth=5, verbose="error")
        series = raw.get_data(sorted(raw.ch_names, key=channel_order.index)).T
    else:
        from nilearn.maskers import NiftiLabelsMasker

        masker = NiftiLabelsMasker(
            atlas_path,
            standardize="zscore_sample",
            high_pass=0.01,
            low_pass=0.1,
            t_r=0.91,
            reports=False,
        )
        series = masker.fit_transform(path).astype(float)
    series = (series - series.mean(0)) / series.std(0)
    return np.array(
        [
            np.corrcoef(series.T),
            ConnectivityMeasure(kind="partial correlation").fit_transform([series])[0],
        ]
    )


def save_graphs(implementation: str, directory: Path, atlas_path: Path) -> None:
    files = sorted(file for file in directory.iterdir() if file.suffix in (".edf", ".gz"))
    if implementation == "baseline":
        with multiprocessing.Pool(2) as pool:
            graphs = pool.starmap(
                read_with_baseline, [(file, atlas_path) for file in files], chunksize=1
            )
    else:
        from brainmgf.config.schema import Modality
        from brainmgf.data.graphs.cache import load_graphs

        options = (
            Modality(atlas=str(atlas_path), t_r=0.91) if directory.name == "fmri" else Modality()
        )
        connectomes = load_graphs([(file, options) for file in files]).graphs
        graphs = [[connectomes[i].pearson, connectomes[i].partial] for i in range(len(files))]
    np.save(directory / f"{implementation}.npy", graphs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("atlas", type=Path, help="Schaefer-200 at 2 mm")
    parser.add_argument("--read", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.read:
        sys.exit(save_graphs(args.read[0], Path(args.read[1]), args.atlas))
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    print_row(
        "input",
        "baseline, s",
        "brainmgf, s",
        "ratio",
        "cached, s",
        "baseline, total GB",
        "brainmgf, total GB",
        "largest difference",
    )
    for modality, count in RECORDING_COUNTS.items():
        with tempfile.TemporaryDirectory() as temporary_directory:
            (directory := Path(temporary_directory, modality)).mkdir()
            with multiprocessing.Pool(2) as pool:
                if modality == "eeg":
                    pool.starmap(write_eeg, [(directory / f"{i}.edf", i) for i in range(count)])
                else:
                    pool.starmap(
                        write_image,
                        [(directory / f"{i}.nii.gz", i, args.atlas) for i in range(count)],
                    )
            baseline_run, cold_run, cached_run = (
                measure_process(
                    [sys.executable, __file__, args.atlas, "--read", implementation, directory],
                    Path(temporary_directory, "cache"),
                    track_memory,
                )
                for implementation, track_memory in [
                    ("baseline", True),
                    ("brainmgf", True),
                    ("brainmgf", False),
                ]
            )
            difference = float(
                np.abs(
                    np.load(directory / "baseline.npy") - np.load(directory / "brainmgf.npy")
                ).max()
            )
            timings = (
                baseline_run.seconds,
                cold_run.seconds,
                baseline_run.seconds / cold_run.seconds,
                cached_run.seconds,
            )
            print_row(
                f"{count} {modality}",
                *timings,
                baseline_run.total_mb / 1000,
                cold_run.total_mb / 1000,
                difference,
            )
