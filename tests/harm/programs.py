"""Writing random programs whose result PyTorch defines.

Each step runs on the CPU as it is written, and is dropped if a right backend could fairly answer otherwise.
"""

import contextlib
import functools
import math
import re
import warnings
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from harm.steps import KINDS

SHAPES = [(3,), (2, 3), (3, 3), (3,), (2, 3), (), (2, 1), (2, 2, 3), (0, 3)]
DTYPES = ["float32"] * 7 + ["float16", "bfloat16", "int64"] * 2 + ["bool", "float64", "int32", "uint8"]
RARE_DTYPES = ["int8", "int16", "complex64"]
INF = math.inf

#: The user's own mistakes, which every device must report. The CPU's other errors are gaps or checks of the data.
MISTAKES = re.compile(
    "must match the size|doesn't match the broadcast shape|can't be cast to the desired|Dimension out of range"
    "|cannot be multiplied|Inplace update to inference tensor|leaf Variable that requires grad|lambda must be greater"
)
#: As a share of the largest number on the way: four roundings in 16 bits, and else `assert_close`'s `atol` or less.
_TOLERANCES = {
    torch.bfloat16: 4 * 2**-7,
    torch.float16: 4 * 2**-10,
    torch.float32: 1e-5,
    torch.complex64: 1e-5,
    torch.float64: 1e-12,
    torch.complex128: 1e-12,
}
_NAME = re.compile(r"\bt\d+\b")
_METHOD = re.compile(r"(t\d+)\.(\w+)\((.*)\)$")
_WRITTEN = re.compile(r"out=(t\d+)|^(t\d+)(?:\.\w+_\(|\S* [-+*]?= |\[.*\] = )|_\(\[(t\d+)|\((t\d+).*inplace=True")
_VIEWS = ("view", "reshape")


class Line(NamedTuple):
    """One statement. Without a kind, it makes an input."""

    code: str
    kind: str = ""
    result: str = ""
    mode: str = ""

    def __str__(self):
        statement = f"{self.result} = {self.code}" if self.result else self.code
        return f"with torch.{self.mode}: {statement}" if self.mode else statement


@functools.lru_cache(4096)
def _compiled(line):
    return compile(str(line), "<program>", "exec")


class Run:
    """A program's variables on one device."""

    def __init__(self, device, **tensors):
        self._scope = {"torch": torch, "F": F, "inf": INF, "nan": math.nan, "device": device, **tensors}

    def execute(self, line):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            exec(_compiled(line), self._scope)

    @property
    def tensors(self):
        return {name: value for name, value in self._scope.items() if _NAME.fullmatch(name)}

    @property
    def gradients(self):
        leaves = {name: t for name, t in self.tensors.items() if not t._is_view() and t.is_leaf}
        return {f"{name}.grad": leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}


@dataclass
class Memory:
    """What is known of one storage."""

    #: The tolerance of the coarsest dtype that was rounded on the way, or 0 if it is exact, and the largest number.
    eps: float = 0.0
    scale: float = 1.0
    #: Whether every backend lays it out alike.
    contiguous: bool = True


def _numbers(tensor):
    tensor = tensor.detach()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).flatten().tolist()


def _eps(tensor):
    return _TOLERANCES.get(tensor.dtype, 0.0)


def _address(tensor):
    return tensor.untyped_storage()._cdata


def _cells(tensor):
    cells = [tensor.storage_offset()]
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        cells = [cell + stride * i for cell in cells for i in range(size)]
    return cells


def _overlaps_itself(tensor):
    return len(set(_cells(tensor))) < tensor.numel()


def _largest(numbers):
    return max((abs(number) for number in numbers if math.isfinite(number)), default=0)


class Unfair(Exception):
    """PyTorch does not define this step's result, or a right backend may round its way to another."""


def _require(condition):
    if not condition:
        raise Unfair


@dataclass
class Program:
    """A program and its state on the CPU. If `raises`, its last line is a mistake."""

    lines: list = field(default_factory=list)
    raises: bool = False

    def __post_init__(self):
        self._replay(self.lines)

    def _replay(self, lines):
        self.lines, self.run, self._memory, self._on_host = [], Run(torch.device("cpu")), {}, set()
        self.gradients = Memory()
        for line in lines:
            _require(not self.raises)
            self._execute(line)

    def memory(self, tensor):
        return self._memory.setdefault(_address(tensor), Memory(contiguous=tensor.is_contiguous()))

    def on_device(self):
        return {name: tensor for name, tensor in self.run.tensors.items() if name not in self._on_host}

    def extend(self, lines, may_raise=False):
        """Add the lines, all or none. Returns whether they were fair."""
        before = list(self.lines)
        try:
            for line in lines:
                self._execute(line)
            _require(may_raise or not self.raises)
        except Unfair:
            self.raises = False
            self._replay(before)
            return False
        return True

    def _execute(self, line):
        tensors = self.run.tensors
        names = _NAME.findall(line.code)
        _require(all(name in tensors for name in names))
        operands = [tensors[name] for name in names]
        written = (match := _WRITTEN.search(line.code)) and tensors[match[match.lastindex]]
        inputs = operands[:-1] if "out=" in line.code else operands
        numbers = [number for tensor in inputs for number in _numbers(tensor)]
        if line.kind:
            self._check_operands(line, inputs, numbers)
        if written is not None and line.kind not in _VIEWS:
            self._check_overlap(line, written, operands)
        shape = None if written is None else written.shape
        try:
            self.run.execute(line)
        except Exception as error:
            _require(MISTAKES.search(str(error)))
            self.lines.append(line)
            self.raises = True
            return
        self.lines.append(line)
        result = self.run.tensors[line.result] if line.result else written
        if not line.kind:
            self.memory(result)
            if "device" not in line.code and not names:
                self._on_host.add(line.result)
        elif line.kind not in _VIEWS:
            if "out=" in line.code and written.shape != shape:  # Resizing a view overwrites its neighbours.
                _require(sum(_address(tensor) == _address(written) for tensor in tensors.values()) == 1)
                _require(len(operands) == 1 + sum(tensor is not written for tensor in operands))
                self.memory(written).contiguous &= written.is_contiguous()
            self._account(line, inputs, numbers, result)
        elif result is not None and _address(result) not in self._memory:
            vars(self.memory(result)).update(vars(self.memory(inputs[0])))

    def _check_operands(self, line, inputs, numbers):
        kind = KINDS[line.kind]
        recorded = any(t.requires_grad for t in inputs) and line.mode not in ("no_grad()", "inference_mode()")
        if any(self.memory(tensor).eps for tensor in inputs):
            is_finite = all(map(math.isfinite, numbers)) and "inf" not in line.code.replace("inference", "")
            _require(kind.stable and (is_finite or kind.result == "moves"))
        _require(not kind.sees_zero_sign or not any(n == 0 and math.copysign(1, n) < 0 for n in numbers))
        _require(not (kind.breaks_ties and recorded) or len(set(map(repr, numbers))) == len(numbers))
        _require(not kind.sees_strides or self.memory(inputs[0]).contiguous)
        _require(kind.result == "moves" or _largest(numbers) < 300)  # The order of a sum would decide what overflows.
        if kind.result != "moves" and not all(map(math.isfinite, numbers)):
            _require(not any(t.is_complex() for t in inputs))  # The formula decides which part gets inf or NaN.
            _require(line.kind != "product" or "alpha=0)" not in line.code)  # BLAS may skip the product.

    def _check_overlap(self, line, written, operands):
        """A write is defined if what it reads is elsewhere, or for an elementwise op, in the very same place."""
        _require(not _overlaps_itself(written))
        others = list(operands)
        del others[next(i for i, tensor in enumerate(others) if tensor is written)]
        for other in others:
            if _address(other) == _address(written) and not set(_cells(other)).isdisjoint(_cells(written)):
                _require(KINDS[line.kind].elementwise and _cells(other) == _cells(written))
                _require(other.shape == written.shape)

    def _account(self, line, inputs, numbers, result):
        """Note how far from the CPU's a right result may be."""
        kind = KINDS[line.kind]
        if line.kind == "backward":
            found = [number for gradient in self.run.gradients.values() for number in _numbers(gradient)]
            # Where a gradient passes through inf, the order of its factors decides between 0, inf and NaN.
            _require(all(map(math.isfinite, found)))
            sources = [self.gradients, *map(self.memory, inputs)]  # The gradient that is passed in may be rounded.
            self.gradients.eps = max(source.eps for source in sources)
            self.gradients.scale = max(_largest(found), *(source.scale for source in sources))
            return
        if result is None:
            return
        found, memory = _numbers(result), self.memory(result)
        sources = [self.memory(tensor) for tensor in inputs]
        eps = max(source.eps for source in sources)
        precision = max(_eps(tensor) for tensor in (*inputs, result))
        if not _eps(result):
            _require(not eps)
            if result.dtype != torch.bool and (line.kind in ("cast", "write", "layout") or "out=" in line.code):
                limits = torch.iinfo(result.dtype)  # A float that does not fit an integer becomes anything.
                floats = [number for tensor in inputs if _eps(tensor) for number in _numbers(tensor)]
                _require(all(limits.min <= number <= limits.max for number in floats))
        elif kind.result != "moves":
            _require(_largest(found) < 300)
            _require(kind.has_one_formula or not (any(map(math.isinf, numbers)) and any(map(math.isnan, found))))
            # Multiples of 1/8 up to 8 fit even bfloat16, so no order of evaluation rounds them.
            is_short = all(n * 8 % 1 == 0 and abs(n) <= 8 for n in (*numbers, *found) if math.isfinite(n))
            if eps or kind.result == "rounds" or not is_short:
                eps = max(eps, precision)
        elif eps:
            eps = max(eps, precision)
        scale = max(_largest(numbers), _largest(found), *(source.scale for source in sources)) if eps else 1
        _require(scale < 300)
        memory.eps, memory.scale = max(memory.eps, eps), max(memory.scale, scale)
        if result.requires_grad:
            self.gradients.eps = max(self.gradients.eps, eps, precision)
            self.gradients.scale = max(self.gradients.scale, scale)

    def alias_checks(self):
        """Lines that fill each tensor with a number of its own. What the others then hold shows who shares memory."""
        return [
            Line(f"{name}.detach().fill_({i % 2 if t.dtype == torch.bool else 10 + i})", "write", mode=mode)
            for i, (name, t) in enumerate(self.on_device().items())
            for mode in ["inference_mode()" if t.is_inference() else ""]
            if not _overlaps_itself(t)
        ]


class _Fields(dict):
    """Fills one template. Its operands are tensors that the program has, or new inputs, whose lines it collects."""

    def __init__(self, rng, program, template, backward):
        self.rng, self.lines, self.tensors = rng, [], program.on_device()
        self._count = len(program.run.tensors)
        ranks = range(2, 3) if "{m}" in template else range(1 if "{v}" in template else 0, 5)
        fits = [name for name, t in self.tensors.items() if t.dim() in ranks and (t.requires_grad or not backward)]
        _require(fits or not backward)
        if fits and (backward or rng.random() < 0.9):
            name = rng.choice([fits[-1], rng.choice(fits)])
            self.shape, self.dtype = tuple(self.tensors[name].shape), str(self.tensors[name].dtype)[6:]
        else:
            self.shape, self.dtype = rng.choice([shape for shape in SHAPES if len(shape) in ranks]), self._dtype()
            name = self.input(self.shape, self.dtype, gradient=0.4)
        self.axis = rng.randrange(-len(self.shape), len(self.shape)) if self.shape else 0
        self.update(a=name, m=name, v=name, d=self.axis)

    def name(self):
        self._count += 1
        return f"t{self._count - 1}"

    def _dtype(self):
        return self.rng.choice(DTYPES if self.rng.random() < 0.95 else RARE_DTYPES)

    def _values(self, dtype):
        if dtype == "bool":
            return [False, True]
        if "int" in dtype:
            extreme = {"int64": [2**40 + 1], "int32": [2**24 + 1]}.get(dtype, [127])
            return [0, 1, 2, 3] + [-1, -2] * (dtype != "uint8") + extreme * (self.rng.random() > 0.9)
        extremes = self.rng.choice([[]] * 8 + [[INF, -INF], [INF], [INF, 65504.0], [math.nan]])
        return [0.0, 1.0, -1.0, 2.0, 0.5, 3.0, -1.5, -2.0, *extremes * 2] + [1j, 1 - 2j] * ("complex" in dtype)

    def constant(self, values, shape, dtype, options=", device=device", mode=""):
        data = torch.tensor(values, dtype=getattr(torch, dtype)).reshape(shape).tolist()
        made = f"tensor({data}" if math.prod(shape) else f"zeros({shape}"
        self.lines.append(Line(f"torch.{made}, dtype=torch.{dtype}{options})", result=self.name(), mode=mode))
        return self.lines[-1].result

    def input(self, shape, dtype, gradient=0.15):
        rng, pool = self.rng, self._values(dtype)
        values = [rng.choice(pool) for _ in range(math.prod(shape))]
        if "float" not in dtype or rng.random() >= gradient:
            return self.constant(values, shape, dtype, mode="inference_mode()" if rng.random() > 0.93 else "")
        leaf = self.constant(values, shape, dtype, ", device=device, requires_grad=True")
        if rng.random() < 0.6:  # A leaf cannot be written to.
            self.lines.append(Line(f"{leaf}.clone()", "layout", self.name()))
        return self.lines[-1].result

    def like(self, shape, dtype):
        fits = [name for name, t in self.tensors.items() if t.shape == shape and str(t.dtype)[6:] == dtype]
        return self.rng.choice(fits) if fits and self.rng.random() < 0.5 else self.input(shape, dtype)

    def __missing__(self, key):
        rng, shape = self.rng, self.shape
        length = shape[self.axis] if shape else 1
        match key:
            case "x":
                return self[rng.choice("bbs")]
            case "b" | "c":
                dtype, draw = self.dtype if rng.random() < 0.7 else self._dtype(), rng.random()
                if draw < 0.15:
                    return self["a"]
                if draw < 0.3 and key == "b":
                    return self.constant(rng.choice(self._values(dtype)), (), dtype, options="")
                if draw < 0.5 and self.tensors:
                    return rng.choice(list(self.tensors))
                return self.like(rng.choice([shape, shape, shape[-1:], (), rng.choice(SHAPES)]), dtype)
            case "e" | "f":
                return self.like(shape, self.dtype)
            case "w":
                return self.like(shape[-1:] * 2, self.dtype)
            case "mask":
                return self.like(rng.choice([shape, shape[-1:]]), "bool")
            case "s" | "r":
                return f"({rng.choice([0, 1, 2, -1, 3, 0.0, 1.0, 0.5, -1.5, True, INF, -INF])})"
            case "n":
                return rng.choice([0, 1, 2, -1, 3, 0.5])
            case "p":
                return rng.choice([0.0, 1.0, 0.5, -0.5, 0.25])
            case "i":
                return self.constant(rng.sample(range(length), length), (length,), "int64")
            case "I":
                along = [length if axis == self.axis % len(shape) else 1 for axis in range(len(shape))]
                index = torch.tensor(rng.sample(range(length), length)).reshape(along).expand(shape)
                return self.constant(index.flatten().tolist(), shape, "int64")
            case "keep":
                return rng.choice([False, True])
            case "dtype":
                return f"torch.{self._dtype()}"
        raise KeyError(key)


def _with_out(fields, program, code):
    """`code` with an `out=` of the right size or, now and then, of a wrong one."""
    trial = Run(torch.device("cpu"), **program.run.tensors)
    try:
        for line in (*fields.lines, Line(code, result="t999")):
            trial.execute(line)
    except Exception:
        raise Unfair from None
    shape, dtype = tuple(trial.tensors["t999"].shape), str(trial.tensors["t999"].dtype)[6:]
    _require(not (code.startswith("torch.mean") and "16" in dtype))  # The CPU of torch 2.4 leaves `out` unwritten.
    out = (
        fields.like(shape, dtype)
        if fields.rng.random() < 0.75
        else fields.input(fields.rng.choice([(0,), (2,)]), dtype)
    )
    return f"{code[:-1]}, out={out})"


def _step(rng, program, name):
    """One step, after the lines that make its inputs."""
    kind = KINDS[name]
    template = rng.choice(kind.choices())
    fields = _Fields(rng, program, template, backward=name == "backward")
    code, form = template.format_map(fields), rng.random()
    method = _METHOD.match(code) if code.count(").") == 0 else None
    if method and form > 0.65 and hasattr(torch.Tensor, f"{method[2]}_"):
        code = f"{method[1]}.{method[2]}_({method[3]})"
    elif form < 0.15 and name not in (*_VIEWS, "backward") and not _WRITTEN.search(code):
        if method and hasattr(torch, method[2]):
            code = f"torch.{method[2]}({', '.join(filter(None, [method[1], method[3]]))})"
        if re.fullmatch(r"torch\.[^.]*(\.\d[^.]*)*\)", code):
            code = _with_out(fields, program, code)
    modes = [""] * 16 + ["no_grad()", "inference_mode()"] * 2
    if kind.autocasts:
        modes += [f"autocast(device.type, torch.{dtype})" for dtype in ("bfloat16", "float16")] * (
            1 + 2 * (name == "product")
        )
    if name == "backward":
        return [*fields.lines, Line(code, name)]
    return [*fields.lines, Line(code, name, "" if _WRITTEN.search(code) else fields.name(), rng.choice(modes))]


def write(rng):
    """A program of 3 to 8 steps, or fewer if it ends in a mistake."""
    program, wanted, steps = Program(), rng.randint(3, 8), 0
    names = [name for name, kind in KINDS.items() for _ in range(kind.weight)]
    for _ in range(60):
        is_last = steps == wanted - 1
        differentiable = any(tensor.grad_fn for tensor in program.run.tensors.values() if not tensor._is_view())
        name = "backward" if is_last and differentiable and rng.random() < 0.7 else rng.choice(names)
        with contextlib.suppress(Unfair):
            steps += program.extend(_step(rng, program, name), may_raise=is_last)
        if steps == wanted:
            break
    return program
