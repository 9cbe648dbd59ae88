"""Simulated stacks and dumps, as a stand-in for GPUs and for thousands of ranks."""

import pickle

from envkit.hang.model import Frame, NodeView, Process, Rank, Stack

SITE = "/env/lib/python3.11/site-packages"
MAIN = Frame("<module>", "/work/train.py", 200)


def collective(name, line=50):
    return (
        Frame(name, f"{SITE}/torch/distributed/distributed_c10d.py", 9),
        Frame("step", "/work/train.py", line),
        MAIN,
    )


LOADING = (Frame("load_shard", "/work/data.py", 88), MAIN)


def views(stacks, *, world=None, gpu=False, waiting_call="", **own):
    """Return eight ranks for each node. `own` has the fields of a rank's process, as in rank1={"cpu": 1}."""
    ranks = [
        Rank(
            number=number,
            node=f"n{number // 8 + 1}",
            world_size=world or len(stacks),
            uses_gpu=gpu,
            process=Process(
                pid=1000 + number,
                stacks=(Stack(frames, 20, "" if frames == LOADING else waiting_call),),
                **{"cpu": float(gpu and frames != LOADING), **own.get(f"rank{number}", {})},
            ),
        )
        for number, frames in enumerate(stacks)
    ]
    return [NodeView(node=ranks[i].node, seconds=30, ranks=tuple(ranks[i : i + 8])) for i in range(0, len(ranks), 8)]


def entry(group, number, state="completed", name="all_reduce", size=4):
    return {
        "process_group": (group, "default_pg" if group == "0" else "undefined"),
        "pg_id": int(group),
        "collective_seq_id": number,
        "profiling_name": f"nccl:{name}",
        "state": state,
        "input_sizes": [[size]],
        "frames": [{"name": "step", "filename": "/work/train.py", "line": 50}],
    }


def write_dumps(folder, entries, groups):
    """`entries` has a list for each rank, or None for a rank that wrote no dump."""
    folder.mkdir(exist_ok=True)
    texts, own = {name: str(list(members)) for name, members in groups.items()}, {}
    for name, members in groups.items():
        for rank in members:
            own.setdefault(rank, {})[name] = {"name": name, "desc": "", "ranks": texts[name]}
    for rank, listed in enumerate(entries):
        if listed is not None:
            dump = {"version": "2.10", "pg_config": own[rank], "pg_status": {}, "entries": listed}
            (folder / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(dump, 2))
    return folder


def large_job(folder, ranks=4096, culprit=17):
    """Groups of eight, and one of all. The culprit's group waits for it, and every other group for that one."""
    groups = {"0": range(ranks), **{str(start // 8 + 1): range(start, start + 8) for start in range(0, ranks, 8)}}
    entries = []
    for rank in range(ranks):
        group = str(rank // 8 + 1)
        listed = [entry(name, number) for number in range(1, 26) for name in (group, "0")]
        if rank // 8 != culprit // 8:
            listed += [entry(group, 26), entry("0", 26, "started")]
        elif rank != culprit:
            listed.append(entry(group, 26, "started"))
        entries.append(listed)
    return write_dumps(folder, entries, groups)
