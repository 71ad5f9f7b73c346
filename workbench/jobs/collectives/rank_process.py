"""A rank's process: does as the worker asks, until it is killed."""

import faulthandler
import signal

from workbench.core.errors import CouldNotRun, Declined, KernelFault, UsageError
from workbench.core.tracebacks import describe
from workbench.devices.device import Device
from workbench.jobs.collectives.rank import Setup
from workbench.jobs.collectives.timed_rank import TimedRank
from workbench.workers import preload
from workbench.workers.channel import Channel
from workbench.workers.protocol import DONE, RAISED


def serve(setup: Setup, device: Device, channel: Channel) -> None:
    stacks = setup.stack_file.open("w")
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stacks, all_threads=True)
    rank = TimedRank(setup, device, channel)
    while True:
        method, arguments = channel.receive()[1]
        try:
            channel.send(DONE, getattr(rank, method)(*arguments))
        except KernelFault as fault:
            channel.send(RAISED, (fault.kind, str(fault)))
        except (Declined, CouldNotRun, UsageError) as error:
            channel.send(RAISED, error)
        except (Exception, SystemExit) as error:
            channel.send(RAISED, ("raised", describe(error)))
        preload.request(is_fake=False)
