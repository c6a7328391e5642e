"""Prints the table of docs/scaling.md. Memory is what the package computes. Times are a model, and not measured."""

from dataclasses import dataclass
from math import ceil, comb

import warpwire as ww

RANKS_IN_NODE = 8
EXPERTS, TOP_K, HIDDEN = 256, 8, 7168
SCALE_BYTES = 4 * HIDDEN // 128
OUT_BYTES, BACK_BYTES = HIDDEN + SCALE_BYTES, 2 * HIDDEN

# Counted: src/moe/relay_layout.hpp.
SLOT_BYTES, PACKET_HEADER_BYTES, REQUEST_HEADER_BYTES, FLAG_BYTES = 16, 256, 128, 8
MOST_CHUNKS, FEWEST_CHUNK_TOKENS = 12, 64

# Measured: docs/performance.md.
KERNELS_US = 10.0
PROXY_US = 6.0

# Assumed. Rates are in bytes a microsecond, one way.
NETWORK_RATE = 50e3
LOCAL_RATES = {"NVLink": 450e3, "xGMI": 7 * 64e3}
TRIP_US = 5.0


def share_reaching(groups: int) -> float:
    """Of the tokens, for one of so many equal groups of experts, with distinct and uniform choices."""
    return 1 - comb(EXPERTS - EXPERTS // groups, TOP_K) / comb(EXPERTS, TOP_K)


@dataclass(frozen=True)
class Way:
    """What one rank sends in a dispatch, or in a combine."""

    network_bytes: float
    transfers: int
    local_bytes: float
    chunks: int
    trips: int

    def microseconds(self, local_rate: float, proxy_us: float) -> float:
        """The slower of the network and the forwarding hides all of the other but one chunk."""
        network = max(self.network_bytes / NETWORK_RATE, self.transfers * proxy_us)
        local = self.local_bytes / local_rate
        return max(network, local) + min(network, local) / self.chunks + self.trips * TRIP_US


def ways(ranks: int, tokens: int) -> tuple[Way, Way]:
    others = ranks // RANKS_IN_NODE - 1
    crossing = tokens * share_reaching(others + 1)
    local_rows = ranks * tokens * share_reaching(ranks) * (RANKS_IN_NODE - 1) / RANKS_IN_NODE
    chunks = ceil(tokens / (ceil(tokens / (MOST_CHUNKS * FEWEST_CHUNK_TOKENS)) * FEWEST_CHUNK_TOKENS))
    flags = (1 + chunks) * FLAG_BYTES
    out = PACKET_HEADER_BYTES + flags + crossing * (OUT_BYTES + (TOP_K + 1) * SLOT_BYTES)
    back = REQUEST_HEADER_BYTES + flags + crossing * (BACK_BYTES + TOP_K * SLOT_BYTES)
    transfers = others * 2 * (1 + chunks)
    return (
        Way(others * out, transfers, local_rows * OUT_BYTES, chunks, min(others, 1)),
        Way(others * back, transfers, local_rows * BACK_BYTES, chunks, 2 * min(others, 1)),
    )


def mebibytes(ranks: int, tokens: int) -> int:
    shape = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": tokens}
    return ww.MoeExchange.bytes_needed(ranks, nodes=ranks // RANKS_IN_NODE, quantize="fp8_block128", **shape) >> 20


def main() -> None:
    cases = {name: (rate, PROXY_US) for name, rate in LOCAL_RATES.items()}
    cases["NVLink, free proxy"] = (LOCAL_RATES["NVLink"], 0.0)
    print(f"| Tokens a rank | Ranks | Transfers each way | MB out / back | {' | '.join(cases)} | MiB a rank |")
    print("|---" * 8 + "|")
    for tokens in (128, 4096):
        for ranks in (8, 16, 32, 64, 128, 256):
            out, back = ways(ranks, tokens)
            cells = [
                f"{tokens} | {ranks} | {out.transfers}",
                f"{out.network_bytes / 1e6:.1f} / {back.network_bytes / 1e6:.1f}",
                *(f"{KERNELS_US + out.microseconds(*c) + back.microseconds(*c):,.0f}" for c in cases.values()),
                f"{mebibytes(ranks, tokens):,}",
            ]
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
