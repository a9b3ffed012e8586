"""``info``: sums up archives, manifests and folders of either, and estimates what Rice would save."""

from collections.abc import Sequence

from ..progress import progress_bar
from .findings import OnFinding
from .inputs import find_inputs, nothing_in
from .survey import SurveyReport, survey


def info(paths: Sequence[str], progress: bool, on_finding: OnFinding) -> SurveyReport:
    """Returns the survey of what the paths stand for. Raises MissingArchiveError for folders with no arrays."""
    inputs = find_inputs(paths, other_files_too=True)
    with progress_bar("Reading", " arrays", progress) as bar:
        report = survey(inputs, lambda record, cut_id: bar.update(), on_finding, size_others=True)
    summary = report.summary
    has_other_files = summary.other_backends.files or summary.other_backends.unreferenced_files
    found_nothing = report.complete and not (
        summary.archives or summary.cuts or summary.stored_hours or has_other_files
    )
    if found_nothing and not inputs.names_a_manifest:
        raise nothing_in(paths[0])
    return report
