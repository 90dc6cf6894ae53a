"""Compile one DXBC compute shader to an x86-64 shared object: dxbc2so.py OUT.so < SHADER

The Windows DirectML.dll ships Shader Model 5 bytecode, a list of instructions on registers of four 32-bit components.
Each instruction becomes a C statement, each component a variable, and the C compiler does the rest. dxbc.h has the
helpers that the statements call.
"""

import struct
import subprocess
import sys
import tempfile
from collections import deque
from pathlib import Path
from typing import NamedTuple

# Instructions, in runs of consecutive opcodes.
INSTRUCTIONS = {
    opcode: name
    for first, names in {
        0: "add and break breakc call callc case continue continuec cut default",
        14: "div dp2 dp3 dp4 else",
        21: "endif endloop endswitch eq exp frc ftoi ftou ge iadd if ieq ige ilt imad imax imin imul ine ineg ishl",
        42: "ishr itof label ld_typed ld_ms log loop lt mad min max custom_data mov movc mul ne nop not or resinfo",
        62: "ret retc round_ne round_ni round_pi round_z rsq",
        75: "sqrt switch sincos udiv ult uge umul umad umax umin ushr utof xor dcl_typed dcl_constants",
        95: "dcl_input",
        104: "dcl_temps dcl_indexable_temp dcl_global_flags",
        129: "rcp f32tof16 f16tof32 uaddc usubb countbits firstbit_hi firstbit_lo firstbit_shi ubfe ibfe bfi bfrev",
        142: "swapc",
        155: "dcl_thread_group dcl_typed dcl_raw dcl_structured dcl_shared_raw dcl_shared_structured",
        161: "dcl_raw dcl_structured ld_typed store_typed ld_raw store_raw ld_structured store_structured",
        169: "atomic_and atomic_or atomic_xor atomic_cmp atomic_iadd atomic_imax atomic_imin atomic_umax atomic_umin",
        180: "imm_atomic_iadd imm_atomic_and imm_atomic_or imm_atomic_xor imm_atomic_mov imm_atomic_cmp",
        186: "imm_atomic_imax imm_atomic_imin imm_atomic_umax imm_atomic_umin sync",
        191: "dadd dmax dmin dmul deq dge dlt dne dmov dmovc dtof ftod",
        210: "ddiv dfma drcp msad dtoi dtou itod utod",
    }.items()
    for opcode, name in enumerate(names.split(), first)
}

# name: (the types of the results, those of the sources, each result in C). u, i and f are 32 bits, and d is 64.
ARITHMETIC = {
    "mov": ("f", "f", "{0}"),
    "movc": ("f", "uff", "{0} ? {1} : {2}"),
    "swapc": ("uu", "uuu", "{0} ? {2} : {1}", "{0} ? {1} : {2}"),
    **{name: ("f", "ff", f"{{0}} {op} {{1}}") for name, op in {"add": "+", "mul": "*"}.items()},
    "div": ("f", "ff", "divide({0}, {1})"),
    **{name: ("d", "dd", f"{{0}} {op} {{1}}") for name, op in {"dadd": "+", "dmul": "*", "ddiv": "/"}.items()},
    **{name: ("u", "uu", f"{{0}} {op} {{1}}") for name, op in {"iadd": "+", "and": "&", "or": "|", "xor": "^"}.items()},
    **{
        prefix + name: ("u", 2 * (prefix or "f"), f"-({{0}} {op} {{1}})")
        for name, op in {"eq": "==", "ne": "!=", "lt": "<", "ge": ">="}.items()
        for prefix in ("", "i", "u", "d")
    },
    **{
        name: ("f", "f", f"__builtin_{function}f({{0}})")
        for name, function in {
            "exp": "exp2", "log": "log2", "sqrt": "sqrt",
            "round_ne": "rint", "round_ni": "floor", "round_pi": "ceil", "round_z": "trunc",
        }.items()
    },
    "mad": ("f", "fff", "__builtin_fmaf({0}, {1}, {2})"),
    "min": ("f", "ff", "__builtin_fminf({0}, {1})"),
    "max": ("f", "ff", "__builtin_fmaxf({0}, {1})"),
    "frc": ("f", "f", "{0} - __builtin_floorf({0})"),
    "rcp": ("f", "f", "1 / {0}"),
    "rsq": ("f", "f", "1 / __builtin_sqrtf({0})"),
    "sincos": ("ff", "f", "softdml_sin({0})", "softdml_cos({0})"),
    "not": ("u", "u", "~{0}"),
    "ineg": ("u", "u", "-{0}"),
    "imad": ("u", "uuu", "{0} * {1} + {2}"),
    "umad": ("u", "uuu", "{0} * {1} + {2}"),
    "imul": ("uu", "ii", "(long){0} * {1} >> 32", "{0} * {1}"),
    "umul": ("uu", "uu", "(u64){0} * {1} >> 32", "{0} * {1}"),
    "udiv": ("uu", "uu", "{1} ? {0} / {1} : -1", "{1} ? {0} % {1} : -1"),
    "uaddc": ("uu", "uu", "{0} + {1}", "{0} + {1} < {0}"),
    "usubb": ("uu", "uu", "{0} - {1}", "{0} < {1}"),
    **{f"{kind}min": ("u", 2 * kind, "{0} < {1} ? {0} : {1}") for kind in "iu"},
    **{f"{kind}max": ("u", 2 * kind, "{0} > {1} ? {0} : {1}") for kind in "iu"},
    "ishl": ("u", "uu", "{0} << ({1} & 31)"),
    "ishr": ("u", "iu", "{0} >> ({1} & 31)"),
    "ushr": ("u", "uu", "{0} >> ({1} & 31)"),
    "countbits": ("u", "u", "__builtin_popcount({0})"),
    "firstbit_lo": ("u", "u", "{0} ? __builtin_ctz({0}) : -1"),
    "firstbit_hi": ("u", "u", "{0} ? __builtin_clz({0}) : -1"),
    "ubfe": ("u", "uuu", "{2} >> ({1} & 31) & low_bits({0})"),
    "ibfe": ("u", "uui", "ibfe({0}, {1}, {2})"),
    "bfi": ("u", "uuuu", "bfi({0}, {1}, {2}, {3})"),
    "f32tof16": ("u", "f", "to_half({0})"),
    "f16tof32": ("f", "u", "from_half({0})"),
    **{f"{a}to{b}": (b, a, "{0}") for a, b in ("if", "uf", "id", "ud", "df", "fd")},
    **{f"{a}to{b}": ("u", a, f"to_{b}({{0}})") for a in "fd" for b in "iu"},
    "dmov": ("d", "d", "{0}"),
    "dmovc": ("d", "udd", "{0} ? {1} : {2}"),
    "dmin": ("d", "dd", "__builtin_fmin({0}, {1})"),
    "dmax": ("d", "dd", "__builtin_fmax({0}, {1})"),
    "dfma": ("d", "ddd", "__builtin_fma({0}, {1}, {2})"),
    "drcp": ("d", "d", "1 / {0}"),
}  # fmt: skip
CONTROL = {
    "if": "if ({test}) {{", "else": "}} else {{", "endif": "}}",
    "loop": "for (;;) {{", "endloop": "}}",
    "switch": "switch ({value}) {{", "case": "case {value}:;", "default": "default:;", "endswitch": "}}",
    "break": "break;", "continue": "continue;", "ret": "return;",
    "breakc": "if ({test}) break;", "continuec": "if ({test}) continue;", "retc": "if ({test}) return;",
    "nop": "", "dcl_input": "", "dcl_global_flags": "",
}  # fmt: skip

# Kinds of operand.
TEMP, ARRAY, LITERAL, LITERAL64, SRV, CONSTANTS, TABLE, NULL, UAV, SHARED = 0, 3, 4, 5, 7, 8, 9, 13, 30, 31
THREAD_IDS = {32: 0, 33: 3, 34: 6, 36: 9}  # Fiber::ids
CLASSES = {SRV: 0, UAV: 1, CONSTANTS: 2}  # D3D12_DESCRIPTOR_RANGE_TYPE
NEGATE, ABSOLUTE = 1, 2  # in an operand's modifier
SYNC_THREADS, SATURATE, IF_NONZERO = 1 << 11, 1 << 13, 1 << 18  # in an instruction's first word


class Operand(NamedTuple):
    kind: int
    indices: list[str]  # in C
    components: list[int]  # those that a result writes, or the four that a source reads
    modifier: int = 0
    literal: tuple[int, ...] = ()


class Translator:
    """Collects the C for a shader, an instruction at a time."""

    def __init__(self, has_spaces):
        self.has_spaces = has_spaces  # Shader Model 5.1 names a resource by its range, and then by its register.
        self.globals, self.lines, self.threads, self.has_barrier = [], [], [], False
        self.registers = []  # (class, space, register) of each view that a dispatch passes in
        self.views, self.strides = {}, {}  # by an operand's kind and first index

    def operand(self, words):
        token = words.popleft()
        modifier = words.popleft() >> 6 & 3 if token >> 31 else 0
        kind, is_vector, selection = token >> 12 & 255, token & 3 == 2, token >> 2 & 3
        if kind in (LITERAL, LITERAL64):
            count = 4 if is_vector else 2 if kind == LITERAL64 else 1
            return Operand(kind, [], [0, 1, 2, 3], modifier, tuple(words.popleft() for _ in range(count)) * 4)
        indices = []
        for dimension in range(token >> 20 & 3):
            form = token >> 22 + 3 * dimension & 7  # a number (0), a register (2), or their sum (3)
            terms = [str(words.popleft())] if form != 2 else []
            terms += [self.read(self.operand(words), 0)] if form >= 2 else []
            indices.append("+".join(terms))
        if not is_vector:
            components = [] if kind == NULL else [0] * 4
        elif selection == 0:  # a mask
            components = [c for c in range(4) if token >> 4 + c & 1]
        else:  # a swizzle, or one component
            components = [token >> 4 + 2 * c * (selection == 1) & 3 for c in range(4)]
        return Operand(kind, indices, components, modifier)

    def view(self, resource):
        key = resource.kind, resource.indices[0]
        return self.views[key].format(*resource.indices)

    def place(self, operand, component):
        """One 32-bit component of a register."""
        kind, indices = operand.kind, operand.indices
        if kind == TEMP:
            return f"r{indices[0]}_{component}"
        if kind in (LITERAL, LITERAL64):
            return f"{operand.literal[component]}u"
        if kind == ARRAY:
            return f"AT(x{indices[0]}, 4 * ({indices[1]}) + {component})"
        if kind == TABLE:
            return f"AT(table, 4 * ({indices[0]}) + {component})"
        if kind == CONSTANTS:
            return f"load({self.view(operand)}, 16ul * ({indices[-1]}) + {4 * component})"
        return f"ids[{THREAD_IDS[kind] + component}]"

    def read(self, source, lane, ty="u"):
        """What a source holds in one lane. A double takes two components, and so has two lanes."""
        if ty == "d":
            low, high = (self.place(source, c) for c in source.components[2 * lane : 2 * lane + 2])
            value = f"D({low}, {high})"
        else:
            value = {"u": "{}", "i": "(int){}", "f": "F({})"}[ty].format(self.place(source, source.components[lane]))
        if source.modifier & ABSOLUTE:
            value = f"__builtin_fabs{'f' * (ty == 'f')}({value})"
        return f"(-{value})" if source.modifier & NEGATE else value

    def write(self, assignments):
        """Compute every value before storing any, since a result may be one of the sources."""
        values = [f"u32 v{i} = {value};" for i, (_, value) in enumerate(assignments)]
        stores = [f"{place} = v{i};" for i, (place, _) in enumerate(assignments)]
        self.lines.append(" ".join(["{", *values, *stores, "}"]))

    def arithmetic(self, name, operands, saturate):
        result_types, source_types, *formulas = ARITHMETIC[name]
        sources, assignments = operands[len(formulas) :], []
        for result, ty, formula in zip(operands, result_types, formulas, strict=False):
            for position, component in enumerate(result.components):
                own_lane = component // 2 if ty == "d" else component
                packed_lane = position // 2 if ty == "d" else position  # where the widths differ
                arguments = [
                    self.read(source, own_lane if (kind == "d") == (ty == "d") else packed_lane, kind)
                    for source, kind in zip(sources, source_types, strict=True)
                ]
                value = formula.format(*arguments)
                value = f"saturate({value})" if saturate else value
                bits = {"f": f"BITS({value})", "d": f"word_of({value}, {component % 2})"}.get(ty, value)
                assignments.append((self.place(result, component), bits))
        self.write(assignments)

    def dot(self, length, result, a, b, saturate):
        total = "-0.0f"
        for lane in range(length):
            total = f"__builtin_fmaf({self.read(a, lane, 'f')}, {self.read(b, lane, 'f')}, {total})"
        total = f"saturate({total})" if saturate else total
        self.write([(self.place(result, c), f"BITS({total})") for c in result.components])

    def offset(self, resource, first, second):
        """In bytes. A raw buffer is addressed by `first`, and a structured one by an element and a place in it."""
        stride = self.strides.get((resource.kind, resource.indices[0]))
        return f"{stride}ul * {first} + {second}" if stride else f"(u64){first}"

    def load(self, name, result, *sources):
        *address, resource = sources
        view, first, second = self.view(resource), self.read(address[0], 0), self.read(address[-1], 0)

        def channel(c):
            if name == "ld_typed":
                return f"softdml_load({view}, {first}, {c})"
            return f"load({view}, {self.offset(resource, first, second)} + {4 * c})"

        self.write([(self.place(result, c), channel(resource.components[c])) for c in result.components])

    def store(self, name, resource, *sources):
        *address, value = sources
        view, first, second = self.view(resource), self.read(address[0], 0), self.read(address[-1], 0)
        if name == "store_typed":
            self.lines.append(f"softdml_store({view}, {first}, {', '.join(self.read(value, c) for c in range(4))});")
            return
        for c in resource.components:
            self.lines.append(
                f"store({view}, {self.offset(resource, first, second)} + {4 * c}, {self.read(value, c)});"
            )

    def atomic(self, name, operands):
        """A plain load and store: threads never run at the same time."""
        result = operands.pop(0) if name.startswith("imm_") else Operand(NULL, [], [])
        resource, address, *values = operands
        operation, values = name.rpartition("_")[2], [self.read(value, 0) for value in values]
        if operation == "cmp":
            new = f"old == {values[0]} ? {values[1]} : old"
        elif operation == "mov":
            new = values[0]
        else:
            cast = "(int)" * (operation in ("imin", "imax"))
            new = ARITHMETIC[operation][2].format(f"{cast}old", cast + values[0])
        second = self.read(address, 1) if len(address.components) > 1 else "0"
        at = f"{self.view(resource)}, {self.offset(resource, self.read(address, 0), second)}"
        results = "".join(f"{self.place(result, c)} = old;" for c in result.components[:1])
        self.lines.append(f"{{ u32 old = load({at}); store({at}, {new}); {results} }}")

    def declare_resource(self, name, words):
        resource = self.operand(words)
        key = resource.kind, resource.indices[0]
        if name.endswith("structured"):
            self.strides[key] = words[0]
        if resource.kind == SHARED:
            size, array = words[0] * (words[1] if name.endswith("structured") else 1), f"g{key[1]}"
            self.globals.append(
                f"static u32 {array}[{size // 4}]; static const View {array}_view = {{{array}, {size}}};"
            )
            self.views[key] = f"&{array}_view"
            return
        if name == "dcl_typed":
            self.strides[key] = 4  # for atomics, which work on 32-bit formats alone
        slot = len(self.registers)
        if self.has_spaces:
            first, last = map(int, resource.indices[1:])
            self.registers += [(CLASSES[resource.kind], words[-1], n) for n in range(first, last + 1)]
            self.views[key] = f"views + ({slot - first} + (int)({{1}}))"
        else:
            self.registers.append((CLASSES[resource.kind], 0, int(key[1])))
            self.views[key] = f"views + {slot}"

    def declare(self, name, words):
        match name:
            case "dcl_thread_group":
                self.threads = list(words)
            case "dcl_temps":
                self.lines += [f"u32 r{n}_{c} = 0;" for n in range(words[0]) for c in range(4)]
            case "dcl_indexable_temp":
                self.lines.append(f"u32 x{words[0]}[{4 * words[1]} + 1] = {{}};")
            case _:
                self.declare_resource(name, words)

    def instruction(self, token, words):
        name = INSTRUCTIONS.get(token & 0x7FF, f"number {token & 0x7FF}")
        if name == "custom_data":
            return self.globals.append(f"static const u32 table[] = {{{', '.join(map(str, [*words, 0]))}}};")
        extension = token
        while extension >> 31:  # These repeat what a resource's declaration says.
            extension = words.popleft()
        if name.startswith("dcl_") and name not in CONTROL:
            return self.declare(name, words)
        operands = []
        while words:
            operands.append(self.operand(words))
        if name in CONTROL:
            value = self.read(operands[0], 0) if operands else ""
            return self.lines.append(
                CONTROL[name].format(value=value, test=value if token & IF_NONZERO else f"!{value}")
            )
        if name in ARITHMETIC:
            return self.arithmetic(name, operands, token & SATURATE)
        if name in ("dp2", "dp3", "dp4"):
            return self.dot(int(name[2]), *operands, token & SATURATE)
        if name in ("ld_typed", "ld_raw", "ld_structured"):
            return self.load(name, *operands)
        if name.startswith("store_"):
            return self.store(name, *operands)
        if "atomic" in name:
            return self.atomic(name, operands)
        if name == "sync":
            self.has_barrier |= bool(token & SYNC_THREADS)
            return self.lines.append("softdml_barrier();" * bool(token & SYNC_THREADS))
        raise NotImplementedError(f"DXBC instruction {name}")


def translate(container):
    """Turn a shader container into C that defines softdml_main and softdml_info."""
    (count,) = struct.unpack_from("I", container, 28)
    parts = struct.unpack_from(f"{count}I", container, 32)
    start = next(p for p in parts if container.startswith((b"SHEX", b"SHDR"), p)) + 8
    version, length = struct.unpack_from("II", container, start)
    code = struct.unpack_from(f"{length}I", container, start)
    shader, at = Translator(has_spaces=version & 255 >= 0x51), 2
    while at < length:
        is_long = INSTRUCTIONS.get(code[at] & 0x7FF) == "custom_data"  # Its length is a word of its own.
        size = code[at + 1] if is_long else code[at] >> 24 & 127
        shader.instruction(code[at], deque(code[at + 1 + is_long : at + size]))
        at += size
    registers = [n for register in shader.registers for n in register]
    info = [*shader.threads, int(shader.has_barrier), len(shader.registers), *registers]  # Program::Info in shaders.h
    lines = [
        '#include "dxbc.h"',
        f"const u32 softdml_info[] = {{{', '.join(map(str, info))}}};",
        *shader.globals,
        "void softdml_main(const View *views, const u32 *ids) {",
        *shader.lines,
        "}",
    ]
    return "\n".join(lines)


def main(target):
    here = Path(__file__).parent
    options = ["-Og", "-march=haswell", "-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-fno-strict-aliasing"]
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:  # other processes must never see half a file
        source, library = Path(scratch, "shader.c"), Path(scratch, "shader.so")
        source.write_text(translate(sys.stdin.buffer.read()), "ascii")
        link = ["-shared", "-fPIC", "-nostartfiles", here / "libd3d12.so", "-lm"]
        subprocess.run(["cc", *options, "-I", here, source, *link, "-o", library], check=True)
        library.replace(target)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
