"""The recipes that ship with the package."""

from dataclasses import dataclass
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the two folders inside the package. A checkout has them beside it.
_ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent


@dataclass(frozen=True)
class ShippedRecipe:
    path: Path

    def header(self) -> tuple[str, str]:
        """What it does and the hardware that it needs: the file's first two comment lines."""
        purpose, hardware = self.path.read_text("utf-8").splitlines()[:2]
        return purpose.removeprefix("# "), hardware.removeprefix("# Hardware: ")


def shipped_recipes() -> dict[str, ShippedRecipe]:
    paths = [path for folder in ("recipes", "reward_models") for path in (_ROOT / folder).glob("*.yaml")]
    return {path.stem: ShippedRecipe(path) for path in sorted(paths, key=lambda path: path.stem)}
