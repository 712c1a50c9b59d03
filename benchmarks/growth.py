"""Shows how a step's time and memory grow with the row's length and with the vocabulary, at 2,048 tokens a step."""

import json
import subprocess
import sys

TOKENS = 2048
SHAPES = [(256, 8192), (256, 50_257), (256, 151_936), (1024, 50_257), (2048, 50_257)]


def main() -> None:
    for length, vocab_size in SHAPES:
        shape = ["--rows", str(TOKENS // length), "--length", str(length), "--vocab-size", str(vocab_size)]
        # Peak memory belongs to a whole process, so each shape gets its own.
        figures = json.loads(subprocess.check_output([sys.executable, "-m", "dlmjax", "bench", *shape, "--json"]))
        print(json.dumps({"length": length, "vocab_size": vocab_size} | figures), flush=True)


if __name__ == "__main__":
    main()
