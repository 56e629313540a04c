"""Time the cross-layer schemes beside vanilla, and experts beside the dense model of their active
size. All are compiled and trained by `satlab train` itself. docs/measurements.md has the method.
"""

import argparse

from tabulate import tabulate

from benchmarks.speed.race import interval, ours, race, ratios

SHAPE = (
    "size.layers=12 size.d_model=256 size.heads=4 size.d_ff=1024 seq_len=256 batch.tokens=2048 "
    "batch.micro=8 match=depth trainer.compile=true"
)
ARMS = {
    **{name: f"arch={name}" for name in ("denseformer", "hyper", "mhc", "muddformer", "attnres")},
    "attnres_grouped": "arch=attnres arch.attnres.group=4",
    "pool": "arch.values=pool",
    "moe": "arch=moe size.d_ff=512",  # two of eight
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arms", nargs="*", help=f"any of {', '.join(ARMS)}; by default all")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--set", default="", help="further overrides for every arm")
    arguments = parser.parse_args()
    vanilla, *others = contenders = [
        ours(name, f"{SHAPE} {ARMS.get(name, '')} {arguments.set}")
        for name in ("vanilla", *(arguments.arms or ARMS))
    ]
    race(contenders, arguments.rounds, steps=2, warm_up_at_once=False)
    rows = [
        [
            other.name,
            f"{other.speed:,.0f}",
            interval(ratios(other, vanilla)),
            interval(ratios(other, vanilla, "flops_per_token_causal")),
            f"{other.peak_bytes / 1e6:,.0f}",
        ]
        for other in others
    ]
    rows.insert(0, ["vanilla", f"{vanilla.speed:,.0f}", "", "", f"{vanilla.peak_bytes / 1e6:,.0f}"])
    headers = ["Arm", "Tokens/s", "Against vanilla", "In FLOP/s", "Peak MB"]
    print(tabulate(rows, headers, tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    main()
