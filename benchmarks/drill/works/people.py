"""People who review, annotate and write a report."""

from benchmarks.common.report import Report
from benchmarks.drill import audit, users
from benchmarks.drill.lab import Lab
from benchmarks.drill.works import Work
from benchmarks.drill.works.imports import stored_run
from webapp.apps.reports import actions as reports
from webapp.apps.reports.markdown import placed

_ITEMS = 1000


class Reviews(Work):
    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        run = stored_run(lab, _ITEMS)
        self._reviewer = users.Reviewer(lab, "reviewer", users.open_queue(lab, run, _ITEMS, 1), 4)
        self._annotator = users.Annotator(lab, str(run.id), 4)
        self.users = [self._reviewer, self._annotator]

    def audit(self, report: Report) -> None:
        audit.check_verdicts(report, [self._reviewer])
        audit.check_annotations(report, [self._annotator])


class Reports(Work):
    """Two people write one report at the same time."""

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        self._written = reports.create(lab.project, lab.admin, "Findings", ["Start."])
        episode = stored_run(lab, 1).episodes.get().uuid
        self._writers = [users.Writer(lab, f"writer-{n}", self._written, episode, 3) for n in (1, 2)]
        self.users = [*self._writers]

    def audit(self, report: Report) -> None:
        written = self.lab.project.reports.get(id=self._written.id)
        newest = written.newest()
        paragraphs = [mark for one in self._writers for mark in (*one.paragraphs, *one.blocks)]
        lines = [line for line in newest.text.splitlines() if line and not line.startswith("[block ")]
        audit.exactly(report, "paragraphs", ["Start.", *paragraphs], lines)
        comments = [mark for one in self._writers for mark in one.comments]
        audit.exactly(report, "comments", comments, written.comments.values_list("text", flat=True))
        frozen = [number for number, one in newest.blocks_by_number().items() if one.data]
        shown = [number for number in placed(newest.text) if number in frozen]
        audit.exactly(report, "blocks", range(1, 1 + sum(len(one.blocks) for one in self._writers)), shown)
        numbers = written.versions.values_list("number", flat=True)
        audit.exactly(report, "versions", range(1, written.version + 1), numbers)
