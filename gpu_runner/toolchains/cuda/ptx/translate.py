"""Translates PTX to C++. A thread is a function that returns whenever it must wait, and resumes where it left off."""

import re
import struct
from collections import ChainMap
from pathlib import Path

from gpu_runner.toolchains.cuda.ptx.arithmetic import TYPE, compared, computed, is_float, value, word
from gpu_runner.toolchains.cuda.ptx.parse import Function, Module, UnsupportedError, Variable, bits, operands, variable

HAS_FENCES = re.compile(r"\b(membar|fence)\.|\.(acquire|release|acq_rel)\.")
_INSTRUCTION = re.compile(r"(?:@(!?\S+) )?([\w.:]+) ?(.*)")
_SPECIAL = {
    **{f"%{name}.{axis}": f"u64({place}[{k}])" for k, axis in enumerate("xyz") for name, place in (
        ("tid", "t.index"), ("ntid", "m.block"), ("ctaid", "m.index"), ("nctaid", "m.grid"))},
    "%laneid": "u64(t.id & 31)", "%warpid": "u64(t.id >> 5)", "WARP_SZ": "u64(32)",
    "%lanemask_eq": "(u64(1) << (t.id & 31))", "%dynamic_smem_size": "u64(m.dynamic_bytes)",
    "%lanemask_lt": "((u64(1) << (t.id & 31)) - 1)", "%lanemask_ge": "~((u64(1) << (t.id & 31)) - 1)",
    "%lanemask_le": "((u64(2) << (t.id & 31)) - 1)", "%lanemask_gt": "~((u64(2) << (t.id & 31)) - 1)",
}  # fmt: skip
_SPACES = {"global": "GLOBAL", "const": "GLOBAL", "shared": "SHARED", "shared::cta": "SHARED", "local": "LOCAL"}
_ATOMIC = {"exch": "{b}", "cas": "{a} == {b} ? {c} : {a}", "inc": "{a} >= {b} ? 0 : {a} + 1"}
_ATOMIC["dec"] = "{a} == 0 || {a} > {b} ? {b} : {a} - 1"
_COMBINING = ("add", "min", "max", "and", "or", "xor")
_NO_EFFECT = ("membar", "fence", "prefetch", "prefetchu", "nanosleep")


def translate(module: Module) -> str:
    """Prints a library whose `launch` runs the module's one entry. Its caller first fills in `variable_at`."""
    whole = _Module(module)
    bodies = [_Function(whole, name).text() for name in module.functions]
    stored = re.findall(r"\b(?:st|atom|red)\.(?!param|local)\S*?(8|16)\s", whole.instructions)
    k, entry = next((k, name) for k, (name, function) in enumerate(module.functions.items()) if function.is_entry)
    return "\n".join(
        [
            f"#define GRAIN {min(map(int, stored), default=32) // 8}",
            f"#define HAS_FENCES {int(bool(HAS_FENCES.search(whole.instructions)))}",
            f"#define HAS_SWAPS {int('.cas.' in whole.instructions)}",
            *(Path(__file__).with_name(name).read_text() for name in ("numbers.h", "machine.h")),
            f"u64 variable_at[{len(module.globals) + 1}];",
            *(f"static void function_{k}(Thread&, void**);" for k in range(len(bodies))),
            f"static const Region shared[] = {{{''.join(whole.shared)} {{}}}};",
            *bodies,
            'extern "C" int launch(u32* shape, void** parameters, Region* regions, int count, char* message) {',
            f"    const Kernel kernel{{function_{k}, {whole.registers[entry]}, {whole.local_bytes}, shared}};",
            "    return run(kernel, shape, parameters, regions, count, message);",
            "}",
        ]
    )


def initial_bytes(given: Variable) -> bytes:
    """Returns the start of a variable's first value. The rest is zeros."""
    size = bits(given.kind) // 8
    try:
        numbers = [int(_number(text, given.kind).removesuffix("ull"), 0) for text in given.initial]
    except ValueError:
        raise UnsupportedError(f"the first value of {plain_name(given.name)}") from None
    return b"".join((number % 256**size).to_bytes(size, "little") for number in numbers)


class _Module:
    def __init__(self, module: Module) -> None:
        self.functions = module.functions
        self.instructions = "\n".join(s for function in module.functions.values() for s in function.statements)
        self.shared = ['{0, 0, "the dynamic shared memory"},']
        self.registers: dict[str, int] = {}
        self.local_bytes = 0
        self.addresses = {v.name: f"variable_at[{k}]" for k, v in enumerate(module.globals)}
        self.addresses |= {v.name: self.place(v) for v in module.variables if v.name not in self.addresses}

    def place(self, given: Variable) -> str:
        """Gives a variable its address. Each shared array gets a megabyte, so that an overrun lands in no other."""
        if given.space == "local":
            start, self.local_bytes = self.local_bytes, self.local_bytes + -(-given.size_bytes // 16) * 16
            return f"u64({start})"
        if given.space != "shared":
            raise UnsupportedError(f"a variable in {given.space} memory inside a function")
        self.shared += [f'{{0, {given.size_bytes}, "shared `{plain_name(given.name)}`"}},'] if given.size_bytes else []
        return f"(u64({len(self.shared) if given.size_bytes else 1}) << 20)"


class _Function:
    def __init__(self, module: _Module, name: str) -> None:
        self.module, self.name = module, name
        self.function: Function = module.functions[name]
        own = {p.name: f"u64(parameters[{k}])" for k, p in enumerate(self.function.parameters)}
        self.names: ChainMap[str, str] = ChainMap({}, own, module.addresses, _SPECIAL)
        self.words, self.waits, self.line = 1, 0, 0  # Word 0 takes what is thrown away.
        self.labels: dict[str, str] = {}

    def text(self) -> str:
        lines = [self._statement(statement) for statement in self.function.statements]
        self.module.registers[self.name] = self.words
        resume = "".join(f"case {k}: goto resume_{k}; " for k in range(1, self.waits + 1))
        start = f"u64* r = t.words; switch (t.resume) {{ {resume}}}"
        return "\n".join(
            [
                f"static void function_{list(self.module.functions).index(self.name)}(Thread& t, void** parameters) {{",
                start if self.function.is_entry else f"u64 r[{self.words}] = {{}};",
                *filter(None, lines),
                ";}",
            ]
        )

    def _statement(self, text: str) -> str:
        if text in "{}":
            self.names = self.names.new_child() if text == "{" else self.names.parents
        elif text.endswith(":"):
            if self.function.statements.count(text) > 1:
                raise UnsupportedError("a label that inline assembly repeats")
            return f"{self._label(text[:-1])}:;"
        elif text.startswith("."):
            self._declare(text)
        elif found := _INSTRUCTION.fullmatch(text):
            try:
                code = self._instruction(found[2], list(operands(found[3])))
                return f"if ({self._read(found[1])} & 1) {{ {code} }}" if found[1] else f"{{ {code} }}"
            except UnsupportedError as error:  # It matters only if a thread gets there.
                lack = re.sub(r'[\\"]', "", str(error)) or f"the instruction {found[2]}"
                return f'lacks("{lack}");'
        return ""

    def _label(self, name: str) -> str:
        return self.labels.setdefault(name, f"label_{len(self.labels)}")

    def _declare(self, text: str) -> None:
        if text.startswith(".line"):
            self.line = int(text.split()[1])
        elif text.startswith(".reg"):
            for name, count in re.findall(r"([\w%$]+)(?:<(\d+)>)?", re.sub(r"\.\w+", "", text)):
                for each in [f"{name}{k}" for k in range(int(count))] if count else [name]:
                    self.names[each] = f"r[{self._reserve(1)}]"
        elif not text.startswith(".pragma"):
            given = variable(text)
            in_words = given.space == "param"
            self.names[given.name] = (
                f"u64(r + {self._reserve(-(-given.size_bytes // 8))})" if in_words else self.module.place(given)
            )

    def _reserve(self, count: int) -> int:
        self.words += count
        return self.words - count

    def _read(self, operand: str, kind: str = "b64") -> str:
        if operand.startswith("!"):
            return f"(~{self._read(operand[1:])})"
        if operand.startswith("{"):
            parts = list(operands(operand[1:-1]))
            size = bits(kind) // len(parts)
            return "(" + " | ".join(f"u64(u{size}({self._read(p)})) << {k * size}" for k, p in enumerate(parts)) + ")"
        if "+" in operand.strip("[]")[1:]:
            return "({} + {})".format(*map(self._read, operand.strip("[]").replace(" ", "").split("+", 1)))
        return self.names.get(operand := operand.strip("[] ")) or f"u64({_number(operand, kind)})"

    def _target(self, operand: str) -> str:
        return "r[0]" if operand == "_" else self._read(operand)

    def _instruction(self, opcode: str, given: list[str]) -> str:
        name, *parts = opcode.split(".")
        kinds, flags = [p for p in parts if TYPE.fullmatch(p)], [p for p in parts if not TYPE.fullmatch(p)]
        space = next((_SPACES[flag] for flag in flags if flag in _SPACES), "GENERIC")
        if any("cluster" in flag or flag in ("b128", "bulk", "mbarrier") for flag in flags):
            raise UnsupportedError
        match name:
            case "bra":
                return f"goto {self._label(given[0])};"
            case "ret":
                return "return;"
            case "exit" if self.function.is_entry:
                return "return;"
            case "trap":
                return f'fail(t, {self.line}, "traps");'
            case "call":
                return self._call(given)
            case "ld" | "ldu" | "st":
                return self._move(name == "st", "PARAM" if "param" in opcode else space, kinds[0], given)
            case "atom" | "red" if not any(flag in ("v2", "v4", "v8") for flag in flags):
                return self._atomic(flags, space, kinds[0], given if name == "atom" else ["_", *given])
            case "cp" if flags[0] == "async":
                return self._copy(flags[1], given)
            case "cvta" if space != "GENERIC":
                return f"{self._target(given[0])} = {self._read(given[1])} {'-' if 'to' in flags else '+'} {space};"
            case "mov" if given[0].startswith("{"):
                size = bits(kinds[0]) // len(targets := list(operands(given[0][1:-1])))
                pieces = (f"{self._target(part)} = u{size}(whole >> {k * size});" for k, part in enumerate(targets))
                return f"u64 whole = {self._read(given[1])}; {' '.join(pieces)}"
            case "mov" if kinds:
                return f"{self._target(given[0])} = {self._read(given[1], kinds[0])};"
            case "bar" | "barrier" | "shfl" | "vote" | "redux" | "activemask":
                return self._together(name, flags, kinds, given)
            case _ if name in _NO_EFFECT:
                return ""
        if not kinds or "{" in given[0]:
            raise UnsupportedError
        words = [self._read(operand, kinds[-1]) for operand in given[1:]]
        first, _, second = given[0].partition("|")
        if not second:
            return f"{self._target(first)} = {computed(name, flags, kinds, words)};"
        if kinds[0].endswith("x2"):
            yes, no = (
                compared(flags, kinds[0][:-2], [f"({w} >> {k})" for w in words[:2]] + words[2:]) for k in (0, 16)
            )
        else:
            yes, no = (compared(flags, kinds[0], words, negated) for negated in (False, True))
        return f"u64 first = {yes}; {self._target(second)} = {no}; {self._target(first)} = first;"

    def _move(self, stores: bool, space: str, kind: str, given: list[str]) -> str:
        address, data = given[:2] if stores else given[1::-1]
        lanes, size = list(operands(data.strip("{}"))), bits(kind)
        held = f"u{size} held[{len(lanes)}]"
        place = f"{space}, t, {self.line}, {self._read(address)}, held, sizeof held"
        if stores:
            return f"{held} = {{{', '.join(f'u{size}({self._read(x, kind)})' for x in lanes)}}}; store({place});"
        widened = (value(f"{'s' if kind[0] == 's' else 'u'}{size}", f"held[{k}]") for k in range(len(lanes)))
        results = (f"{self._target(lane)} = {each};" for lane, each in zip(lanes, widened, strict=True))
        return f"{held}; load({place}); {' '.join(results)}"

    def _atomic(self, flags: list[str], space: str, kind: str, given: list[str]) -> str:
        words = ["u64(old)", *(self._read(operand, kind) for operand in given[2:])]
        if name := next((flag for flag in flags if flag in _ATOMIC), None):
            new = word(kind, _ATOMIC[name].format(**dict(zip("abc", (value(kind, w) for w in words), strict=False))))
        else:
            new = computed(next(flag for flag in flags if flag in _COMBINING), [], [kind], words[:2])
        size = bits(kind)
        place = f"*(u{size}*)atomically({space}, t, {self.line}, {self._read(given[1])}, {size // 8})"
        return f"u{size}& place = {place}; u{size} old = place; place = {new}; {self._target(given[0])} = old;"

    def _copy(self, form: str, given: list[str]) -> str:
        if form == "commit_group":
            return "++t.groups;"
        if form.startswith("wait"):
            return f"finish_copies(t, {f't.groups - {given[0]}' if given else '++t.groups'});"
        target, source, size, *rest = (self._read(operand) for operand in given)
        return f"start_copy(t, {self.line}, {target}, {source}, {size}, u32({rest[0] if rest else size}));"

    def _call(self, given: list[str]) -> str:
        name = next(operand for operand in given if not operand.startswith("("))
        passed = [self._read(p) for operand in given if operand != name for p in operands(operand.strip("()"))]
        if name == "__assertfail":
            return f'fail(t, {self.line}, "fails the assertion `%.100s`", *(char**){passed[0]});'
        if name == "vprintf":
            return ""
        if name not in self.module.functions:
            raise UnsupportedError(f"a call of {name}")
        listed = "".join(f"(void*){address}, " for address in passed)
        return f"void* passed[] = {{{listed}0}}; function_{list(self.module.functions).index(name)}(t, passed);"

    def _together(self, name: str, flags: list[str], kinds: list[str], given: list[str]) -> str:
        """Prints a barrier or warp collective. A thread posts a value and waits, and then sees what others posted."""
        flags = [flag for flag in flags if flag not in ("sync", "aligned", "cta")]
        first, _, second = given[0].partition("|")
        words = [self._read(operand) for operand in given[1:]]
        match name, flags, words:
            case "bar", ["warp"], []:
                wait, then = f"WARP, 0, {self._read(first)}", ""
            case "bar" | "barrier", [], []:
                wait, then = "BLOCK, 0, 0", ""
            case "bar" | "barrier", ["red", mode], [_, vote]:
                results = {"popc": "m.ayes", "or": "m.ayes > 0", "and": "m.ayes == m.voters"}
                wait, then = f"BLOCK, {vote} & 1, 0", results[mode]
            case "shfl", [mode], [posted, lane, clamp, mask]:
                wait = f"WARP, {posted}, {mask}"
                then = f"shuffled(t, {mode.upper()}, {lane}, {clamp}, {self._target(second or '_')})"
            case "vote", [mode], [vote, mask]:
                results = {"ballot": "ballot(t)", "any": "ballot(t) != 0", "all": "ballot(t) == t.present"}
                results["uni"] = "!ballot(t) || ballot(t) == t.present"
                wait, then = f"WARP, {vote} & 1, {mask}", results[mode]
            case "redux", [mode], [posted, mask] if not is_float(kinds[0]):
                combined = computed(mode, [], kinds, ["a", "b"])
                wait, then = f"WARP, {posted}, {mask}", f"folded(t, [](u64 a, u64 b) {{ return {combined}; }})"
            case "activemask", [], []:
                wait, then = "WARP, 0, 0", "t.present"
            case _:
                raise UnsupportedError
        if not self.function.is_entry:
            raise UnsupportedError("a barrier or shuffle in a function that is not inlined")
        self.waits += 1
        resumed = f"resume_{self.waits}: {f'{self._target(first)} = {then}' if then else ''};"
        return f"wait(t, {self.waits}, {self.line}, {wait}); return; {resumed}"


def _number(text: str, kind: str) -> str:
    """Prints a literal's bits."""
    if re.fullmatch(r"0[fF][\da-fA-F]{8}|0[dD][\da-fA-F]{16}", text):
        if is_float(kind) and bits(kind) != 4 * len(text[2:]):
            number = struct.unpack(">f" if len(text) == 10 else ">d", bytes.fromhex(text[2:]))[0]
            return word(kind, repr(number).replace("inf", "INFINITY").replace("nan", "NAN"))
        return f"0x{text[2:]}ull"
    if re.fullmatch(r"-?(0[xX][\da-fA-F]+|\d+)U?", text):
        return f"{text.removesuffix('U')}ull"
    if re.fullmatch(r"-?\d+\.\d*([eE]-?\d+)?", text) and is_float(kind):
        return word(kind, text)
    raise UnsupportedError(f"the operand {text}")


def plain_name(mangled: str) -> str:
    """`_ZZ7softmaxE4tile` is `tile`, a static of softmax."""
    found = re.search(r"E(\d+)([A-Za-z_]\w*)$", mangled)
    return found[2][: int(found[1])] if found else mangled
