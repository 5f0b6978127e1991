from pathlib import Path

from mlxglm.hub.locate import DEMO_FOLDER

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
CHECKPOINTS = {"mini-g64": DEMO_FOLDER, "mini-row": FIXTURES / "mini-row", "mini-gguf": FIXTURES / "mini-gguf"}
