"""Reads CIFTI parcel series and matrices, whose axis types determine the layout."""

from pathlib import Path

import nibabel
import numpy as np
from nibabel.cifti2.cifti2_axes import ParcelsAxis, SeriesAxis

from brainmgf.config.schema import Modality
from brainmgf.data.readers.layout import Table, interpret_table
from brainmgf.data.readers.signal import Signal, UnreadableFileError


def read_cifti(path: Path, options: Modality) -> Signal:
    image = nibabel.Cifti2Image.from_filename(path)
    axes = [image.header.get_axis(i) for i in range(image.ndim)]
    axis_types = sorted(type(axis).__name__ for axis in axes)
    if axis_types not in (["ParcelsAxis", "SeriesAxis"], ["ParcelsAxis", "ParcelsAxis"]):
        raise UnreadableFileError(
            "it is CIFTI, but neither a series of parcels (.ptseries.nii) nor their matrix "
            "(.pconn.nii). Make one with `wb_command -cifti-parcellate`."
        )
    row_names, column_names = (
        a.name.tolist() if isinstance(a, ParcelsAxis) else None for a in axes
    )
    if series_axis := next((axis for axis in axes if isinstance(axis, SeriesAxis)), None):
        layout = "time_by_node" if column_names else "node_by_time"
        t_r = options.t_r or (series_axis.step if series_axis.unit == "SECOND" else None)
        options = options.model_copy(update={"layout": layout, "t_r": t_r})
    return interpret_table(Table(np.asarray(image.dataobj), column_names, row_names), options)
