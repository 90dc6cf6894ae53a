"""Reading policies as people write and save them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import rand, routes

import autoshim
from autoshim import ops
from autoshim.backends.base import Backend
from autoshim.ops.call import Call
from autoshim.policy import reader, sources, to_toml

CLEAN = 'format = 1\n\n[[rule]]\nop = "sum"\nwhen = { min_rank = 6 }\nroute = "reshape"\nreason = "caf\u00e9"\n'


def read(tmp_path, content):
    path = tmp_path / "mine.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return reader.read(path)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_any_encoding_and_line_end_reads_like_a_clean_file(tmp_path, encoding, newline):
    (rule,) = read(tmp_path, CLEAN.replace("\n", newline).encode(encoding)).rules
    assert rule.table == {"op": "sum", "when": {"min_rank": 6}, "route": "reshape", "reason": "caf\u00e9"}


@pytest.mark.parametrize(("word", "page"), [("caf\u00e9", "cp1252"), ("\u041c\u0436", "cp1251"), ("\u53c2", "gbk")])
def test_a_file_in_a_code_page_opens_as_windows_1252(tmp_path, word, page):
    text = f"# {word}\n" + CLEAN.replace("caf\u00e9", f"<{word}>")
    (rule,) = read(tmp_path, text.encode(page)).rules
    assert (rule.route, rule.table["when"]) == ("reshape", {"min_rank": 6})
    assert rule.reason == f"<{word}>".encode(page).decode("cp1252")


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_any_bytes_in_a_comment_leave_the_rules_as_they_are(tmp_path, mark):
    """Windows-1252 leaves five bytes undefined, which other code pages use."""
    (rule,) = read(tmp_path, mark + b"# " + bytes(range(128, 256)) + b"\n" + CLEAN.encode("cp1252")).rules
    assert rule.table == {"op": "sum", "when": {"min_rank": 6}, "route": "reshape", "reason": "caf\u00e9"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_an_empty_file_opens_without_a_word(tmp_path, encoding, caplog):
    assert read(tmp_path, "".encode(encoding)).rules == ()
    assert not caplog.records


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("torch_diretcml", "torch_directml"),
        ("troch_directml", "torch_directml"),
        ("torchdirectml", "torch_directml"),
        ("DirectX", "directml"),
        ("torch_vulkan", "torchvulkan"),
        ("vulcan", "vulkan"),
        ("torch_ocl", "pytorch_ocl"),
        ("cdua", "cuda"),
    ],
)
def test_a_mistyped_backend_is_refused_with_the_likely_name(tmp_path, name, meant):
    with pytest.raises(autoshim.PolicyError, match=f"mine.toml: unknown backend '{name}'. Did you mean '{meant}'"):
        read(tmp_path, f'backend = "{name}"')


@pytest.mark.filterwarnings("error")
def test_a_known_backend_need_not_be_installed_and_goes_by_any_of_its_names(tmp_path):
    policy = read(tmp_path, 'backend = ["Torch-DirectML", "dml", "dlprim", "torchvulkan", "cuda:0", "mps"]')
    assert policy.backends == ("torch_directml", "torch_directml", "pytorch_ocl", "torchvulkan", "cuda", "mps")


@pytest.mark.parametrize("name", ["torch_npu", "npu", "torch_musa", "torch_opencl", "opencl", "hpu", "amd"])
def test_a_backend_that_is_neither_known_nor_installed_opens_with_a_warning(tmp_path, name):
    with pytest.warns(UserWarning, match=f"'{name}', which is neither installed"):
        assert read(tmp_path, f'backend = "{name}"').backends == (name,)


@pytest.mark.filterwarnings("error")
def test_an_installed_backend_may_have_any_name(tmp_path, monkeypatch):
    (tmp_path / "torch_vulkan.py").write_text("raise SystemExit('imported')", encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    assert read(tmp_path, 'backend = "torch_vulkan"').backends == ("torch_vulkan",)


def test_letter_case_does_not_matter(tmp_path):
    text = 'FORMAT = 1\n[[Rule]]\nOP = "Sum"\nWhen = { DType = "Torch.Float32", Min_Rank = 2 }\nRoute = "CPU"'
    (rule,) = read(tmp_path, text).rules
    op = ops.get("sum.dim_IntList")
    assert rule.route == "cpu"
    assert rule.selects(op)
    calls = [Call(Backend("meta", "meta", "Meta"), op, (rand(*shape).to("meta"), [0]), {}) for shape in ([2], [2, 2])]
    assert [rule.matches(call) for call in calls] == [False, True]


@pytest.mark.parametrize(
    "name",
    [
        "lerp",
        "lerp_",
        "torch.lerp",
        "aten.lerp.Scalar",
        "torch.ops.aten.lerp_.Scalar",
        "aten::lerp.Scalar_out",
        " 'ATEN::LERP.SCALAR_OUT' ",
        "The operator 'aten::lerp.Scalar_out' is not currently supported on the DML backend",
    ],
)
def test_an_ops_name_selects_its_functional_in_place_and_out_forms(name):
    rule = reader.rule({"op": name, "route": "cpu"}, "test")
    assert all(rule.selects(ops.get(form)) for form in ("lerp.Scalar", "lerp_.Scalar", "lerp.Scalar_out"))
    assert rule.selects(ops.get("lerp.Tensor")) == ("scalar" not in name.lower())
    assert not rule.selects(ops.get("add.Tensor"))


@pytest.mark.parametrize(
    ("second_rule", "expected"),
    [
        ('op = "lrep"\nroute = "cpu"', ["rule 2", "unknown op 'lrep'", "'lerp'"]),
        ('op = "aten::lerp.Scaler"\nroute = "cpu"', ["rule 2", "aten::lerp.Scalar"]),
        ('op = "lerp"\nroute = "cpuu"', ["rule 2", "unknown route", "'cpu'"]),
        ('op = "lerp"\nrute = "cpu"', ["rule 2", "unknown key", "'route'"]),
        ('op = "lerp"', ["rule 2", "has no route"]),
        ('op = []\nroute = "cpu"', ["rule 2", "empty"]),
        ('op = "lerp"\nroute = "cpu"\nwhen = { minrank = 2 }', ["rule 2", "'min_rank'"]),
        ('op = "lerp"\nroute = "cpu"\nwhen = { min_rank = "2" }', ["rule 2", "when.min_rank", "whole number"]),
        ('op = "lerp"\nroute = "cpu"\nwhen = { dtype = "flaot32" }', ["rule 2", "'float32'"]),
        ('op = "lerp"\nroute = "cpu"\nwhen = { arg.wieght = 1 }', ["rule 2", "'weight'"]),
        ('op = "lerp"\nroute = "cpu"\nwhen = { backend_version = "new" }', ["rule 2", "version range"]),
        ('op = "lerp"\nroute = "cpu"\nto = "float32"', ["rule 2", 'route = "cast"']),
        ('op = "transpose"\nroute = "cpu"', ["rule 2", "view"]),
        ("op = lerp", ["not valid TOML", "rule 2", "quotes"]),
        ("op = \u201clerp\u201d", ["not valid TOML", "straight quotes"]),
    ],
)
def test_a_mistake_gets_one_message_with_the_file_the_rule_and_a_suggestion(tmp_path, second_rule, expected):
    with pytest.raises(autoshim.PolicyError) as caught:
        read(tmp_path, f"{CLEAN}\n[[rule]]\n{second_rule}\n")
    for part in ["mine.toml", *expected]:
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format = 2", "reads format = 1"),
        ("#" * (reader.MAX_BYTES + 1), "larger than the limit"),
        ("rule = " + "[" * 100_000, "nested more deeply"),
        ("rule = " + "[" * 30 + "]" * 30, "nested more deeply"),
        ("a." * 200_000 + "a = 1", "nested more deeply"),
        ("rule = { " + "a." * 200_000 + "a = 1 }", "nested more deeply"),
    ],
    ids=["format", "size", "brackets", "closed brackets", "dotted key", "inline dotted key"],
)
def test_a_file_beyond_the_limits_is_refused(tmp_path, text, message):
    with pytest.raises(autoshim.PolicyError, match=message):
        read(tmp_path, text)


def test_only_a_shipped_policy_may_name_an_op_that_this_torch_lacks():
    text = '[[rule]]\nop = "op_of_a_later_torch"\nroute = "cpu"'
    assert len(reader.parse(text, "shipped.toml", shipped=True).rules) == 1
    with pytest.raises(autoshim.PolicyError, match="unknown op"):
        reader.parse(text, "mine.toml")


@given(st.text(st.characters(exclude_categories=["Cs"]), min_size=1))
def test_a_written_rule_reads_back_whole(reason):
    table = {"op": ["sum", "cat"], "when": {"arg": {"dim": {"below": 0}}}, "route": "cpu", "reason": reason}
    assert reader.parse(to_toml(table), "written").rules[0].table == table


def test_users_files_come_first_in_their_order(tmp_path, monkeypatch):
    for name in ("given", "environment", "autoshim"):
        (tmp_path / f"{name}.toml").write_text(CLEAN, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AUTOSHIM_POLICY", "environment.toml")
    loaded = sources.load(["given.toml"])
    assert [policy.files[0] for policy in loaded[:3]] == [
        str(tmp_path / name) for name in ("given.toml", "environment.toml", "autoshim.toml")
    ]
    assert loaded[3:] == list(sources.shipped())


@pytest.mark.parametrize(
    ("header", "when", "applies"),
    [
        ("", "{ arg.dim = 1 }", True),
        ("", "{ arg.dim = { above = 1 } }", False),
        ("", "{ arg.dtype = { given = false }, dtype = 'floating' }", True),
        ("", "{ dtype = 'integer' }", False),
        ("", "{ max_rank = 1 }", False),
        ("", "{ contiguous = false }", False),
        ("", "{ torch_version = '>=2.4' }", True),
        ("", "{ backend_version = '>99' }", False),
        ("", "{ device.float64 = false }", False),
        ("backend = 'mps'", "{}", False),
    ],
)
def test_a_rule_applies_only_where_its_conditions_hold(enable, device, header, when, applies):
    enable(f"{header}\n[[rule]]\nop = 'cumsum'\nwhen = {when}\nroute = 'cpu'", builtin=False)
    with autoshim.profile() as profile:
        torch.cumsum(rand(2, 3).to(device), 1)
    assert routes(profile) == ({"cumsum": "cpu"} if applies else {})


def test_the_first_matching_rule_wins(enable, device):
    enable("""
        [[rule]]
        op = "exp"
        when = { max_rank = 1 }
        route = "native"
        [[rule]]
        op = "exp"
        route = "error"
        reason = "Not today."
    """)
    torch.testing.assert_close(rand(3).to(device).exp().cpu(), rand(3).exp())
    with pytest.raises(autoshim.AutoshimError, match=r"float32\[3, 3\].*rule 2: Not today"):
        rand(3, 3).to(device).exp()


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_rule_pasted_from_a_web_page_reads_like_a_clean_one(tmp_path, encoding):
    clean = CLEAN.replace("\u00e9", "e")
    pasted = clean.replace(" ", "\N{NO-BREAK SPACE}").encode(encoding)
    assert read(tmp_path, pasted).rules[0].table == read(tmp_path, clean).rules[0].table


def test_each_shipped_policy_is_found_by_the_backend_that_it_names():
    for policy in sources.shipped():
        (name,) = policy.backends
        assert [found.files for found in sources.shipped(name)] == [policy.files]
