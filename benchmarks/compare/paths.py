"""Where the comparison keeps things."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PEERS_VENV = ROOT / "build" / "peers-venv"
PEERS_PYTHON = PEERS_VENV / "bin" / "python"
WITH_VLLM = ROOT / "scripts" / "with-vllm"
OUTPUT = ROOT / "build" / "compare"
LOGS = OUTPUT / "logs"
RESULTS = OUTPUT / "results.json"
PAGE = ROOT / "docs" / "performance.md"
README = ROOT / "README.md"
PLOT = ROOT / "docs" / "performance.svg"
