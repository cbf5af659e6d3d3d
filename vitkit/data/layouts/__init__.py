"""The ways in which a folder can hold labelled images. They are tried in this order, and `--layout` names one."""

from collections.abc import Callable
from typing import NamedTuple

from ..options import ReadOptions
from ..splits import LabelledData
from . import detection, exports, file_names, folders, listed, stored
from .survey import Survey


class Layout(NamedTuple):
    recognises: Callable[[Survey], bool]
    read: Callable[[Survey, ReadOptions], LabelledData]


LAYOUTS = {
    "saved-dataset": Layout(stored.is_saved_dataset, stored.read_saved_dataset),
    "parquet": Layout(stored.is_parquet, stored.read_parquet),
    "manifests": Layout(listed.has_usual_manifest, listed.read),
    "teachable-machine": Layout(exports.is_teachable_machine, exports.read_teachable_machine),
    "webdataset": Layout(exports.is_webdataset, exports.read_webdataset),
    "detection": Layout(detection.recognises, detection.refuse),
    "other-manifests": Layout(listed.needs_manifest, listed.read),
    "file-names": Layout(file_names.recognises, file_names.read),
    "split-folders": Layout(folders.has_split_folders, folders.read_split_folders),
    "splits-in-classes": Layout(folders.has_splits_in_classes, folders.read_splits_in_classes),
    "class-folders": Layout(lambda _: True, folders.read_class_folders),
}
