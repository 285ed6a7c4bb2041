"""The objects that the monitors of one worker share."""

import threading
from dataclasses import dataclass

from vramq.broker.model.hosts import Inventory
from vramq.broker.store import Store
from vramq.broker.store.hosts import HostIdentity
from vramq.gpu_worker.worker.programs import Programs
from vramq.gpu_worker.worker.supervisor_pool import SupervisorPool
from vramq.gpu_worker.workspace import Workspace


@dataclass(frozen=True)
class WorkerContext:
    store: Store
    host_id: HostIdentity
    inventory: Inventory
    workspace: Workspace
    programs: Programs
    supervisors: SupervisorPool
    closing: threading.Event
    device_filter: bool
