"""Detecting from a program's traceback that it failed because `--backports` was not given."""

from __future__ import annotations

import re

from autoshim.diagnosis.commands import versions

_NAMES = """
    Buffer accelerator set_submodule register_load_state_dict_pre_hook register_state_dict_post_hook safe_globals
    get_unsafe_globals_in_checkpoint get_total_norm clip_grads_with_norm_ CheckpointPolicy infer_schema
    create_selective_checkpoint_contexts TransformGetItemToIndex DTensor Replicate Shard FSDPModule fully_shard
    register_vmap register_autocast triton_op wrap_triton set_stance
"""
_NAME = "|".join(_NAMES.split())
#: The errors that torch 2.4 raises where a backport is missing, and that of transformers' guard on `torch.load`.
_SYMPTOMS = (
    rf"^AttributeError: (module 'torch[\w.]*' has no attribute '({_NAME})'|.* has no attribute 'set_submodule')",
    r"^AttributeError: 'CustomOpDef' object has no attribute 'register_(vmap|autocast)'",
    r"^TypeError: optimizer can only optimize Tensors, but one of the params is tuple",
    rf"^ImportError: cannot import name '({_NAME})' from 'torch",
    r"^ModuleNotFoundError: No module named 'torch\.(accelerator|nn\.attention\.flex_attention|distributed\.tensor\.)",
    r"^TypeError: .* unexpected keyword argument '(enable_gqa|in_order|padding_side|set_priority)'",
    r"^ValueError: infer_schema\(func\): .* unsupported",
    r"^ValueError: .* upgrade torch to at least v2\.6",
)
#: The generic errors of a library that is too new for this torch. A missing package other than torch does not match.
_MISSING_NAME = r"^(ImportError|AttributeError|NameError|ModuleNotFoundError: (?!No module named '(?!torch\.)))"


def hint(tracebacks: str) -> str | None:
    """A message that suggests `--backports` if the tracebacks show that it may help. Otherwise None."""
    packages = versions.installed()
    if not versions.can_have_backports(packages):
        return None
    if any(re.search(symptom, tracebacks, re.MULTILINE) for symptom in _SYMPTOMS):
        subject = "the program"
    elif re.search(_MISSING_NAME, tracebacks, re.MULTILINE):
        folders = set(re.findall(r"(?<=[\\/])\w+(?=[\\/])", tracebacks))
        names = [name for name in versions.needing_backports(packages) if name.replace("-", "_") in folders]
        if not names:
            return None
        subject = f"{names[0]} {packages[names[0]].version}"
    else:
        return None
    return (
        f"autoshim: {subject} expects a later torch than {packages['torch'].version.public}. Run it with --backports."
    )
