"""All that is kept of a watched job, in bounded memory."""

from __future__ import annotations

from collections import deque

from cpulaunch.watch.frames import Frame, RankView, Sample, Timeline
from cpulaunch.watch.job import WatchedJob

_RECENT_SAMPLES = 30
# Imports are serial and full of page faults. Without steps to go by, this much of a start is not judged.
START_SECONDS = 15.0


class History:
    def __init__(self, job: WatchedJob) -> None:
        self.job = job
        self.timeline = Timeline()
        self.recent: deque[Frame] = deque(maxlen=_RECENT_SAMPLES)
        self.views: dict[int, RankView] = {}  # now
        self.working_views: dict[int, RankView] = {}  # the last ones from the midst of the work
        self.seconds = 0.0
        self.steps = 0

    def add(self, sample: Sample) -> None:
        frame = sample.frame
        steps = max((int(tally.steps) for tally in frame.ranks.values()), default=0)
        # A view counts once work has followed it, since the last one shows a job that is packing up.
        if sample.views and (steps or not self.steps):
            for rank, view in self.views.items():
                kept = self.working_views.get(rank)
                between_epochs = kept and kept.workers and not view.workers
                if not between_epochs:
                    self.working_views[rank] = view
        self.views = sample.views
        self.steps += steps
        self.seconds = frame.start + frame.seconds
        self.recent.append(frame)
        self.timeline.append(frame)

    def steady(self, frames: list[Frame]) -> list[Frame]:
        """Those of `frames` that lie inside the training loop, without its start and its end."""
        if not self.steps:
            start = 0 if self.job.from_outside else START_SECONDS
            return [frame for frame in frames if frame.start >= start and frame.ranks]
        stepping = [index for index, frame in enumerate(frames) if frame.all_ranks.steps]
        return frames[stepping[0] + 1 : stepping[-1]] if stepping else []
