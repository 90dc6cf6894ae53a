import pytest

import autoshim


@pytest.fixture(scope="session")
def out_of_tree(backend):
    if backend.key != "PrivateUse1":
        pytest.skip("PyTorch's own devices get no patches by default")


@pytest.fixture(scope="module")
def patched(tmp_path_factory, device):
    """The patches on ops apply to any backend, whether or not its policy names them."""
    path = tmp_path_factory.mktemp("policy") / "patches.toml"
    names = "autocast", "channels_last", "transformer_fast_path"
    path.write_text("".join(f'[[patch]]\nname = "{name}"\n' for name in names), encoding="utf-8")
    with autoshim.enable(path, devices=[device], report=False):
        yield
