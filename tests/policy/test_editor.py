"""Adding to a user's policy loses nothing and changes no byte of it."""

import pytest

from autoshim import PolicyError
from autoshim.policy import editor, reader

RULE = '[[rule]]\nop = "tan"\nroute = "cpu"\n'
OWN = """# \u041c\u043e\u0451.
[[rule]]
op = "sin"
route = "cpu"

# About the patch.
[[patch]]
name = "autocast"

# About cos.
[[rule]]
op   = 'cos'
route = "cpu"  # \u041a\u043e\u043d\u0435\u0446.
"""
ENCODINGS = [(encoding, "") for encoding in ("utf-8", "utf-16-le", "utf-16-be", "cp1251", "cp866", "gbk", "cp932")]
ENCODINGS += [(encoding, "\ufeff") for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rules.toml"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("encoding", "mark"), ENCODINGS)
def test_a_rule_is_added_once_in_the_files_own_encoding_and_line_ends(path, encoding, mark, newline):
    path.write_bytes((mark + OWN).replace("\n", newline).encode(encoding))
    assert editor.add(path, [RULE, RULE]) == [RULE]
    assert editor.add(path, [RULE]) == []
    assert path.read_bytes() == f"{mark}{OWN}\n{RULE}".replace("\n", newline).encode(encoding)
    assert list(path.parent.iterdir()) == [path]


def test_a_reason_that_the_files_code_page_cannot_hold_is_escaped(path):
    path.write_bytes(OWN.rstrip().encode("cp1251"))
    entry = RULE + 'reason = "\u53c2\u6570"\n'
    assert [editor.add(path, [entry]) for _ in range(2)] == [[entry], []]
    assert reader.read(path).rules[-1].reason == "\u53c2\u6570"
    assert path.read_bytes().removeprefix(OWN.encode("cp1251")).isascii()


@pytest.mark.parametrize(
    "own",
    [
        'rule = [{ op = "sin", route = "native" }]  # Mine.\n',
        'rule = [\n  { op = "sin", route = "native" },  # Mine.\n]\n',
        '[[Rule]]  # Mine.\nop = "sin"\nroute = "native"\n',
        '[[rule]]  # Mine.\nop\xa0=\xa0"sin"\nroute = "native"',
    ],
)
def test_a_rule_for_the_cpu_comes_after_the_users_own_and_before_the_learned_one_that_fell_short(path, own):
    path.write_text(own, encoding="utf-8")
    editor.add(path, [RULE.replace("cpu", "cast") + 'evidence = "learned"\n'])
    assert [editor.add(path, [RULE]) for _ in range(2)] == [[RULE], []]
    assert [rule.route for rule in reader.read(path).rules] == ["native", "cpu", "cast"]
    assert "  # Mine.\n" in path.read_text(encoding="utf-8")


def test_a_file_that_cannot_take_a_rule_is_left_as_it_was(path):
    own = '[rule]\nop = "sin"\nroute = "cpu"\n'
    path.write_text(own, encoding="utf-8")
    with pytest.raises(PolicyError, match=r'(?s)Add this by hand.*op = "tan"'):
        editor.add(path, [RULE])
    assert path.read_text(encoding="utf-8") == own


def test_a_file_is_made_only_once_there_is_something_to_add(path):
    editor.add(path, [])
    assert not path.exists()
    editor.add(path, [RULE])
    assert path.read_text(encoding="utf-8") == f"format = 1\n\n{RULE}"
