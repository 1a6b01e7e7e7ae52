"""Time and memory of reading a log, against its size: python benchmarks/loading.py"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

MEASURE = """
import resource, sys, time
from envs.logs import read_log
def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
before, started = peak(), time.process_time()
read_log([sys.argv[1]])
print(time.process_time() - started, peak() - before)
"""


def episode(number: int) -> str:
    texts = [f"You are in room {number} 🙂", "go north", f"Door {number} is shut.", "open door"]
    messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
    return json.dumps({"messages": messages, "reward": number % 2}, ensure_ascii=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for count, layout in (25_000, "JSON Lines"), (100_000, "JSON Lines"), (100_000, "array"):
            opening, separator, closing = ("[", ",", "]") if layout == "array" else ("", "\n", "")
            with (path := Path(folder, "log.json")).open("w", encoding="utf-8") as file:
                file.writelines((separator if number else opening) + episode(number) for number in range(count))
                file.write(closing)
            seconds, peak = map(float, subprocess.check_output([sys.executable, "-c", MEASURE, path]).split())
            size = path.stat().st_size
            print(f"{count:,} episodes, {layout}, {size / 1e6:.0f} MB: {seconds:.1f} s, {peak / size:.1f} x the file")
