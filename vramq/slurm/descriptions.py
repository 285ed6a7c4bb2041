"""What `scontrol show` says of a job, a node or a partition, as lines of keys and values."""

from collections.abc import Mapping, Sequence

from vramq.broker.model.hosts import Host
from vramq.broker.model.policy import Policy
from vramq.slurm import jobs, nodes
from vramq.slurm.flags import VERSION
from vramq.slurm.rows import Row, format_time, group_of, partitions, uid_of
from vramq.slurm.values import format_duration, format_memory

Lines = list[Mapping[str, object]]

_STATES = {"drained": "IDLE+DRAIN", "draining": "MIXED+DRAIN"}


def of_job(row: Row) -> Lines:
    job, per_task = row.job, max(1, row.cpus // int(row.tasks)) if row.tasks.isdecimal() else 1
    array = {"ArrayJobId": row.array_id, "ArrayTaskId": row.indices} if row.indices else {}
    if array and job.max_running and job.max_running < jobs.MOST_ARRAY_TASKS:
        array["ArrayTaskThrottle"] = job.max_running
    return [
        {"JobId": job.id, **array, "JobName": row.name},
        {
            "UserId": f"{row.owner}({uid_of(row.owner)})",
            "GroupId": "{}({})".format(*group_of(row.owner)),
        },
        {
            "Priority": 0 if job.held else job.priority,
            "Account": row.account or "(null)",
            "QOS": row.qos,
        },
        {"JobState": row.state, "Reason": row.reason, "Dependency": row.dependency},
        {
            "Requeue": int(row.may_requeue),
            "Restarts": row.restarts,
            "BatchFlag": 1,
            "ExitCode": row.exit_code,
        },
        {
            "RunTime": format_duration(row.elapsed_s),
            "TimeLimit": format_duration(row.request.time_s),
        },
        {"SubmitTime": format_time(job.submitted_at, "Unknown")},
        {
            "StartTime": format_time(row.started_at, "Unknown"),
            "EndTime": format_time(row.ends_at, "Unknown"),
            "Deadline": format_time(job.deadline, "N/A"),
        },
        {"Partition": row.partition},
        {"NodeList": ",".join(row.hosts) or "(null)"},
        {"BatchHost": row.hosts[0]} if row.hosts else {},
        {"NumNodes": row.nodes, "NumCPUs": row.cpus, "NumTasks": row.tasks, "CPUs/Task": per_task},
        {"TRES": row.tres},
        {"MinCPUsNode": row.cpus // row.nodes, "MinMemoryNode": row.memory},
        {"Command": row.command},
        {"WorkDir": row.folder},
        {"Comment": row.comment} if row.comment else {},
        {"StdErr": row.file("error")},
        {"StdIn": row.file("input")},
        {"StdOut": row.file("output")},
        {"TresPerNode": row.gres} if row.request.gpus else {},
    ]


def of_node(host: Host, policy: Policy, now: int) -> Lines:
    inventory, booked_mb = host.inventory, host.booked.get("mem_mb", 0)
    booked, total = nodes.cores(host)[0], sum(nodes.cores(host))
    own = [name for name in partitions(policy) if nodes.is_in(name, policy, host)]
    states = [_STATES.get(state, state.upper()) for state in nodes.states(host, now)]
    return [
        {"NodeName": host.name},
        {"CPUAlloc": booked, "CPUEfctv": total, "CPUTot": total, "CPULoad": nodes.load(host)},
        {"AvailableFeatures": nodes.features(host)},
        {"ActiveFeatures": nodes.features(host)},
        {"Gres": nodes.gres(host)},
        {
            "NodeAddr": inventory.address or inventory.hostname,
            "NodeHostName": inventory.hostname,
            "Version": VERSION,
        },
        {"RealMemory": inventory.mem_mb, "AllocMem": booked_mb, "FreeMem": nodes.free_mb(host)},
        {"State": "+".join(states)},
        {"Partitions": ",".join(own)},
        {"CfgTRES": _tres(total, inventory.mem_mb, len(inventory.cards))},
        {"AllocTRES": _tres(booked, booked_mb, nodes.booked_cards(host), is_billed=False)},
        {"Reason": nodes.reason(host)} if nodes.reason(host) else {},
    ]


def of_partition(name: str, policy: Policy, hosts: Sequence[Host]) -> Lines:
    own = [host.inventory for host in hosts if nodes.is_in(name, policy, host)]
    cores = sum(each.millicores // 1000 for each in own)
    tres = _tres(cores, sum(each.mem_mb for each in own), sum(len(each.cards) for each in own))
    return [
        {"PartitionName": name},
        {"AllowGroups": "ALL", "AllowAccounts": "ALL", "AllowQos": "ALL"},
        {"Default": "YES" if name == partitions(policy)[0] else "NO"},
        {"DefaultTime": format_duration(policy.default_time) if policy.default_time else "NONE"},
        {"MaxNodes": "UNLIMITED", "MaxTime": format_duration(policy.max_time), "MinNodes": 0},
        {"Nodes": ",".join(each.name for each in own) or "(null)"},
        {"State": "UP", "TotalCPUs": cores, "TotalNodes": len(own)},
        {"TRES": tres},
    ]


def _tres(cores: int, memory_mb: int, gpus: int, *, is_billed: bool = True) -> str:
    memory = memory_mb and format_memory(memory_mb)
    amounts = {"cpu": cores, "mem": memory, "billing": is_billed and cores, "gres/gpu": gpus}
    return ",".join(f"{name}={amount}" for name, amount in amounts.items() if amount)
