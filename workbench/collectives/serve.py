"""A rank's process: does as the worker asks, until it is killed."""

import faulthandler
import pickle
import signal
from multiprocessing.connection import Connection

from workbench.collectives.rank import Setup
from workbench.collectives.timed_rank import TimedRank
from workbench.errors import CouldNotRun, Declined, KernelFault, UsageError
from workbench.tracebacks import describe
from workbench.workers.protocol import DONE, RAISED


def serve(setup: Setup, connection: Connection) -> None:
    stacks = setup.stack_file.open("w")
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stacks, all_threads=True)
    rank = TimedRank(setup, connection)
    while True:
        method, arguments = pickle.loads(connection.recv_bytes())
        try:
            rank.send(DONE, getattr(rank, method)(*arguments))
        except KernelFault as fault:
            rank.send(RAISED, (fault.kind, str(fault)))
        except (Declined, CouldNotRun, UsageError) as error:
            rank.send(RAISED, error)
        except (Exception, SystemExit) as error:
            rank.send(RAISED, ("raised", describe(error)))
