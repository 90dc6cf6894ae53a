"""Draw docs/report.svg from the README's own example: PYTHONPATH=. tests/softdml/run docs/draw_report.py"""

import io
import re
from pathlib import Path

from rich.console import Console

import autoshim
from autoshim.reporting import terminal

DOCS = Path(__file__).parent

readme = (DOCS.parent / "README.md").read_text(encoding="utf-8")
example = compile(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0], "demo.py", "exec")
exec(example, {})  # The software device compiles its shaders in the first run.
with autoshim.profile() as profile:
    exec(example, {})

console = Console(file=io.StringIO(), record=True, width=116)
console.print(terminal.report(profile.report.to_dict(), "op"))
picture = re.sub(r"@font-face \{.*?\}", "", console.export_svg(title="python demo.py"), flags=re.DOTALL)
(DOCS / "report.svg").write_text(picture, encoding="utf-8")
