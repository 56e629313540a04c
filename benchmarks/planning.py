"""Time the planning of 2,000 jobs: python benchmarks/planning.py"""

import subprocess
import sys
import time

SWEEPS = {
    "4 arms x 500 seeds": ["arch=vanilla,satformer,resformer,san", "seed=range(500)"],
    "200 arms x 10 seeds": ["arch=vanilla,san", "budget.steps=range(1,101)", "seed=range(10)"],
    "2,000 arms": ["arch=vanilla,san", "budget.steps=range(1,1001)"],
}

if __name__ == "__main__":
    for name, keys in SWEEPS.items():
        began = time.perf_counter()
        command = [sys.executable, "-m", "satlab", "train", "-m", "--dry-run", *keys]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        print(f"{name}: {time.perf_counter() - began:.1f} s")
