"""Eight short chats at once on real weights: treadle beside mlx_lm.server, both through HTTP.

    python benchmarks/chats.py [--model ID] [--peer-python PATH] [--runs 3]

The rate is all reply tokens over the time from the first request to the last token. Each figure is
the median of the runs, after one short request that warms up.
"""

import argparse
import json
import statistics
import sys

from clients import Server, Stream, serving, treadle

TOPICS = [
    "a canal lock",
    "a rainbow",
    "a bicycle pump",
    "a sewing machine",
    "a compass",
    "a volcano",
    "a piano",
    "a windmill",
]
OPENINGS = ["Explain how", "Describe how", "Tell me how", "Write about how", "Teach me how"]
REPLY_TOKENS = 64


def rate(server: Server, model: str, questions: list[str], max_tokens: int) -> float:
    common = {"model": model, "temperature": 0, "max_tokens": max_tokens}
    bodies = [{"messages": [{"role": "user", "content": text}], **common} for text in questions]
    streams = [Stream() for _ in bodies]
    server.run("/v1/chat/completions", bodies, streams)
    seconds = max(s.arrivals[-1] for s in streams) - min(s.sent for s in streams)
    return sum(stream.completion_tokens for stream in streams) / seconds


def measure(name: str, server: Server, model: str, runs: int) -> float:
    rate(server, model, ["Hello."], 4)
    rates = [
        rate(server, model, [f"{opening} {topic} works." for topic in TOPICS], REPLY_TOKENS)
        for opening in OPENINGS[:runs]
    ]
    median = statistics.median(rates)
    rounded = [round(each, 1) for each in rates]
    print(json.dumps({"server": name, "tokens_per_second": round(median, 1), "runs": rounded}))
    return median


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer-python", default=sys.executable, help="one that has mlx-lm")
    parser.add_argument("--runs", type=int, default=3, choices=range(1, len(OPENINGS) + 1))
    options = parser.parse_args()
    with treadle(options.model) as server:
        ours = measure("treadle", server, options.model, options.runs)
    with serving(options.peer_python, "-m", "mlx_lm", "server", "--model", options.model) as server:
        theirs = measure("mlx_lm.server", server, options.model, options.runs)
    print(json.dumps({"ratio": round(ours / theirs, 2)}))


if __name__ == "__main__":
    main()
