"""Wait for a run's other ranks, and agree with them on a clean part of torch's store."""

import secrets
import time
from datetime import timedelta

import torch.distributed as dist

from satlab.errors import SatlabError
from satlab.runtime.rank_info import RankInfo

# Ranks start together, but importing torch from a cold file server can set them far apart.
ARRIVAL_SECONDS = 120


def meet(rank_info: RankInfo, patience: timedelta) -> dist.Store:
    deadline, timeout = time.monotonic() + ARRIVAL_SECONDS, timedelta(seconds=ARRIVAL_SECONDS)
    try:
        store, *_ = next(
            dist.rendezvous(rank_info.meeting, rank_info.rank, rank_info.size, timeout=timeout)
        )
        # torchrun keeps its store when it restarts the ranks, so each start takes a new prefix.
        prefix = own = secrets.token_hex(8)
        if not rank_info.is_leader:
            store.set(f"satlab/asks/{rank_info.rank}", own)
            prefix = store.get(f"satlab/answers/{own}").decode()
        store.add(f"{prefix}/arrived", 1)
        while rank_info.is_leader and store.add(f"{prefix}/arrived", 0) < rank_info.size:
            for asks in (f"satlab/asks/{rank}" for rank in range(1, rank_info.size)):
                if store.check([asks]):
                    store.set(f"satlab/answers/{store.get(asks).decode()}", prefix)
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(0.05)
        if rank_info.is_leader:
            store.set(f"{prefix}/all here", "")
        store.get(f"{prefix}/all here")
    except (TimeoutError, RuntimeError) as error:
        raise SatlabError(
            f"The {rank_info.size} ranks did not all reach {rank_info.meeting} within "
            f"{ARRIVAL_SECONDS} s. Look at the other nodes' output, and give each the same command."
        ) from error
    store.set_timeout(patience)
    return dist.PrefixStore(prefix, store)
