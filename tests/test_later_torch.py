"""A later torch may drop a private name. `make test-newest-torch` runs this file on the newest one, with no backend."""

from support import python, script

PRIVATE_FUNCTIONS = """
    _utils._sparse_tensors_to_validate _utils._get_obj_state _utils._validate_loaded_sparse_tensors
    _utils.set_tensor_metadata serialization._get_restore_location serialization._legacy_load _tensor_str._Formatter
    _tensor_str._add_suffixes _utils._get_available_device_type _C._swap_tensor_impl _C._is_view_replay_enabled
"""


def test_enable_works_for_pytorchs_own_devices_and_finds_every_private_name(tmp_path):
    source = """
        import importlib, io, logging, pkgutil, torch, autoshim, autoshim._torch
        from autoshim._torch.lookup import Missing
        logging.basicConfig()
        for found in pkgutil.iter_modules(autoshim._torch.__path__, "autoshim._torch."):
            values = vars(importlib.import_module(found.name)).values()
            assert not [value for value in values if isinstance(value, Missing)], found.name
        with autoshim.enable(devices=["cuda", "xpu"]):
            torch.save(torch.eye(2).to_sparse(), file := io.BytesIO())
            print(torch.load(io.BytesIO(file.getvalue()), weights_only=True).to_dense().lerp(torch.ones(2), 0.5).sum())
    """
    done = python(script(tmp_path, source))
    assert done.stdout == "tensor(3.)\n" and "cannot patch" not in done.stderr, done.stderr


def test_a_missing_private_name_costs_only_its_feature(tmp_path):
    source = f"""
        import torch, autoshim
        for path in {PRIVATE_FUNCTIONS.split()}:
            module, name = path.split(".")
            vars(getattr(torch, module)).pop(name, None)
        autoshim.enable("policy.toml", devices=["cuda"])
        print((torch.ones(2) * 2).tolist())
    """
    script(tmp_path, 'patch = [{ name = "loading" }, { name = "saving" }]', "policy.toml")
    done = python(script(tmp_path, source), cwd=tmp_path)
    assert done.stdout == "[2.0, 2.0]\n", done.stderr
