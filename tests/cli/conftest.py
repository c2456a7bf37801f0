import pytest

from tests.toy_data import write_toy


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    """`large` has 40 train frames and 7 for validation; `small` has 10. Tests leave it as it is."""
    root = tmp_path_factory.mktemp("root")
    write_toy(root, "large", splits={"train": (8,) * 5, "val": (3, 4)}, cameras=("image", "wrist_image"))
    write_toy(root, "small", lengths=(4, 6), seed=1)
    (root / "mix.yaml").write_text("datasets:\n  - {name: large, weight: 1}\n  - {name: small, weight: 6}\n")
    return root
