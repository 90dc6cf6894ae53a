"""A backend's error keeps its type, and gains the op, the shapes and what to do."""

import ctypes

import pytest
import torch
from support import ROOT, python, script

from autoshim import ops
from autoshim.backends import descriptors, messages
from autoshim.backends.base import Backend
from autoshim.ops.call import Call
from autoshim.routing import advice

DIRECTML = Backend("torch_directml", "privateuseone", "PrivateUse1")
DIRECTML.folder = "directml"


def undecodable(text, code_page):
    with pytest.raises(UnicodeDecodeError) as raised:
        text.encode(code_page).decode("utf-8")
    raised.value.code_page = code_page
    return raised.value


# The software device speaks only English and is never removed, so these errors are made as the plugin makes them.
@pytest.mark.parametrize(
    ("error", "words", "fatal"),
    [
        (RuntimeError("Unknown error -2147024809"), ["E_INVALIDARG", "--learn"], False),
        (RuntimeError("Unknown error -2147024882"), ["out of memory", "smaller batch"], True),
        (RuntimeError("Unknown error -2005270523"), ["GPU was removed", "again"], True),
        (RuntimeError("The GPU device instance has been suspended."), ["GPU was removed"], True),
        (RuntimeError("CHECK failed: ((((HRESULT)0x80070057L))) == (((HRESULT)0L))"), ["E_INVALIDARG"], False),
        (RuntimeError("CHECK failed: ((((HRESULT)0x8007000EL))) == (((HRESULT)0L))"), ["out of memory"], True),
        (RuntimeError("CHECK failed: ((HRESULT)0x88000001L)"), ["own checks failed"], False),
        (undecodable("参数错误。", "gbk"), ["参数错误", "E_INVALIDARG"], False),
        (undecodable("パラメーターが間違っています。", "cp932"), ["パラメーター", "E_INVALIDARG"], False),
        (undecodable("Параметр задан неверно.", "cp1251"), ["Параметр", "E_INVALIDARG"], False),
        (undecodable("内存资源不足，无法完成此操作。", "gbk"), ["out of memory"], True),  # noqa: RUF001
        (undecodable("Erreur non spécifiée", "cp1252"), ["is not UTF-8"], False),
        (MemoryError(), ["not enough memory"], True),
        (TypeError(), [], False),
    ],
)
def test_an_error_is_explained_and_keeps_its_type(error, words, fatal, monkeypatch):
    monkeypatch.setattr(messages, "CODE_PAGE", getattr(error, "code_page", "utf-8"))
    kind, original = type(error), str(error)
    call = Call(DIRECTML, ops.get("sum.dim_IntList"), (torch.ones(2, 3), [1]), {})
    explained = advice.explained(advice.explained(error, call), call)
    assert type(explained) is kind and str(explained).startswith(original)
    assert str(explained).count("aten::sum.dim_IntList(self=float32[2, 3], dim=[1]") == 1
    assert all(word in str(explained) for word in words)
    assert advice.is_fatal(explained, DIRECTML) == fatal


@pytest.mark.parametrize(
    "text",
    [
        "RuntimeError: Return counts not implemented for unique operator for DirectML",
        "RuntimeError: Not implemented. Use a dense tensor.",
        "NotImplementedError: Not implemented",
        "RuntimeError: shape '[180004001]' is invalid for input of size 21475000331",
    ],
)
def test_an_error_that_only_contains_the_words_or_digits_of_a_code_gets_no_advice(text):
    assert messages.find(text, "directml") is None


@pytest.mark.windows
@pytest.mark.parametrize(("code", "meaning"), [(-2147467263, "does not support"), (-2147024809, "E_INVALIDARG")])
def test_a_code_is_known_by_the_words_of_the_running_windows(code, meaning):
    assert meaning in advice.summary(RuntimeError(ctypes.FormatError(code)), DIRECTML)


@pytest.mark.directml
def test_an_invalid_argument_that_cannot_be_retried_is_explained(device, enable):
    enable(builtin=False)
    counts = torch.ones(3, dtype=torch.uint8).to(device)
    with pytest.raises(RuntimeError, match=r"(?s)cumsum.*uint8\[3\].*E_INVALIDARG"):
        counts.cumsum_(0)


@pytest.mark.directml
def test_no_memory_is_explained(tmp_path):
    source = """
        import autoshim, torch
        import torch_directml
        autoshim.enable(builtin=False)
        column = torch.ones(10000, 1).to(torch_directml.device()).requires_grad_()
        for attempt in (lambda: column @ column.T, lambda: column.repeat(1, 9999)):
            try:
                attempt()
            except RuntimeError as error:
                print(repr(error))
        print(len(autoshim.report().rows))
    """
    product, repeat, rows = python(script(tmp_path, source), env={"SOFTDML_MEMORY_MB": "300"}).stdout.splitlines()
    assert product.startswith("OutOfMemoryError") and "Could not allocate" in product and "[10000, 10000]" in product
    assert "aten::repeat(self=float32[10000, 1]" in repeat and "smaller batch" in repeat
    assert rows == "0"


def test_backward_works_on_a_backend_that_was_imported_after_the_first_one(tmp_path, backend):
    source = f"""
        import autoshim, torch
        torch.ones(1, requires_grad=True).backward()
        import {backend.name}
        autoshim.enable()
        x = torch.ones(2).to("{backend.device()}").requires_grad_()
        (x * 3).cpu().sum().backward()
        print(x.grad.tolist(), torch.func.grad(lambda x: (x * x).sum())(x).tolist())
    """
    done = python(script(tmp_path, source))
    assert done.stdout.splitlines()[-1:] == ["[3.0, 3.0] [2.0, 2.0]"], done.stderr


@pytest.mark.parametrize("backend_name", descriptors.MODULES)
def test_the_docs_answer_a_search_for_each_known_message(backend_name):
    page = (ROOT / "docs" / "errors.md").read_text(encoding="utf-8")
    for message in messages.known(descriptors.MODULES[backend_name].name):
        unsigned = set(map(str, message.hresult))  # The plugin prints a code in hex or with its sign.
        assert [word for word in message.spellings() if word not in unsigned and word.lower() not in page.lower()] == []
