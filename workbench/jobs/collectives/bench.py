"""A collective's benchmark. A call takes as long as its slowest rank."""

from collections.abc import Callable
from typing import Any

from layerops.collectives.implementations import IMPLEMENTATIONS
from workbench.candidates.capture import PRODUCTION
from workbench.core.case import Case
from workbench.core.errors import KernelFault, UsageError
from workbench.core.reports.bench import Measurement
from workbench.devices.device import Device
from workbench.jobs.bench.loop import Benchmark, time_calls
from workbench.jobs.bench.runner import CANDIDATE, COPY
from workbench.jobs.collectives.case_runner import RankCaseRunner, share_of
from workbench.jobs.collectives.problem import delays_of
from workbench.jobs.collectives.rank import IN_PLACE, Rank
from workbench.jobs.requests import BenchRequest
from workbench.workers.channel import Channel


class RankBench(Benchmark):
    def __init__(self, request: BenchRequest, device: Device, channel: Channel) -> None:
        assert request.layer.world_size
        self._runner = RankCaseRunner(request.layer.world_size, request.candidate, device, channel)
        backend = "gloo" if device.kind == "cpu" else "nccl"
        known = (backend, backend + IN_PLACE, PRODUCTION, *IMPLEMENTATIONS)
        super().__init__(request, device, channel, self._runner.problem, self._runner.ran_on, known)
        usual = (backend,) if request.candidate.implementation else (backend, PRODUCTION)
        self._peers = usual if request.peers is None else request.peers
        if any(map(delays_of, self.cases)):
            raise UsageError("a delayed rank is for checks; it would spoil a timing")

    def measure(self, case: Case) -> Measurement:
        result = self._runner.attempt(case).result
        fault = result.detail if result.status == "failed" else ""
        if result.status == "skipped" or result.kind == "raised":
            left_out = {self.request.candidate.name: result.detail.splitlines()[0]}
            return Measurement(case, fault=fault, left_out=left_out)
        inputs, ranks = self._runner.expect(case).inputs, self._runner.ranks
        self.channel.begin("timing", case, is_candidate=True)
        for rank, remote in enumerate(ranks.remotes):
            own_case, [own] = share_of(rank, case, [inputs])
            remote.call(Rank.stage, own_case, own, None)

        def slowest(name: str, method: Callable[..., Any], *args: Any) -> Any:
            return max(ranks.call(method, name, *args))

        names = (CANDIDATE, *self._peers, COPY)
        left_out = {name: why for name in names if (why := ranks.call(Rank.add_call, name)[0])}
        try:
            timings = time_calls([n for n in names if n not in left_out], slowest, ["in step"])
        except KernelFault as error:
            return Measurement(case, fault=str(error))
        (candidate, *peers, copy), [x, *others] = timings.values(), inputs.tensors().values()
        cost = x.nbytes, len(others) * x.numel()
        return Measurement(case, *cost, candidate, (*peers,), copy, copy.median, fault, left_out)
