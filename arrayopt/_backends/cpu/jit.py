"""All our use of llvmlite, and the glue between generated code and Python."""

import ctypes
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import binding

from ..._arrays.types import Array
from . import half
from .lock import LOCK
from .numpy_abi import address_of


def check_executable_memory() -> None:
    """Raise `OSError` where running compiled code would crash the process."""
    binding.check_jit_execution()


@functools.cache
def _host() -> functools.partial[Any]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return functools.partial(
        binding.Target.from_default_triple().create_target_machine,
        cpu=binding.get_host_cpu_name(),
        features=binding.get_host_cpu_features().flatten(),
        jit=True,
    )


class NativeCode:
    """Compiled IR. Its functions live as long as this object does.

    The IR is already vectorised, so it goes straight to code generation.
    """

    def __init__(self, source: str) -> None:
        with LOCK:
            if " x half>" in source and "-f16c" in _host().keywords["features"]:
                source += half.SOURCE
            machine = _host()()
            for name in re.findall(r"declare \w+ @(Py\w+)", source):
                function = getattr(ctypes.pythonapi, name)
                binding.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
            module = binding.parse_assembly(source)
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            module.verify()
            self._engine = binding.create_mcjit_compiler(module, machine)
            self._engine.finalize_object()

    def function(self, name: str) -> NativeFunction:
        with LOCK:
            return NativeFunction(self, self._engine.get_function_address(name))


class NativeFunction(NamedTuple):
    code: NativeCode
    address: int


class Owner(ctypes.Structure):
    """A structure that keeps alive the code and the memory that it points to."""

    def point_to(self, **targets: NativeFunction | Array) -> None:
        for name, target in targets.items():
            setattr(
                self, name, target.address if type(target) is NativeFunction else address_of(target)
            )
        self.__dict__.update(targets)  # the fields themselves hide these entries


def python_api(name: str, result: Any, *arguments: Any) -> Any:
    """A function of Python's stable C API."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_METH_FASTCALL = 0x80
_new_builtin = python_api(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)

BUILTIN_PROLOGUE = """
  %context.object = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %context = call ptr @PyLong_AsVoidPtr(ptr %context.object)"""
BUILTIN_DECLARATIONS = """
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyLong_AsVoidPtr(ptr)"""


class Builtin:
    """Turns `ptr f(ptr %self, ptr %args, i64 %count)` into Python built-in functions.

    Calling one costs a fraction of a ctypes call, which would be most of a small step.
    """

    def __init__(self, source: str, name: str) -> None:
        self._code = NativeCode(source + BUILTIN_DECLARATIONS)
        self._definition = _MethodDefinition(
            name.encode(), self._code.function(name).address, _METH_FASTCALL, None
        )
        # Built-ins read their definition even while they are destroyed, so it is never freed.
        python_api("Py_IncRef", None, ctypes.py_object)(self)

    def bind(self, context: Owner) -> Callable[..., Any]:
        """A function whose `BUILTIN_PROLOGUE` finds `context`."""
        held = (ctypes.addressof(context), context)
        return _new_builtin(ctypes.addressof(self._definition), held, None)  # type: ignore[no-any-return]


def fields(structure: type[ctypes.Structure], base: str, *names: str) -> str:
    """IR that defines `%base.name.at`, a field's address, and `%base.name`, its value."""
    kinds = {name: kind for name, kind, *_ in structure._fields_}
    lines = []
    for name in names:
        kind = "ptr" if kinds[name] is ctypes.c_void_p else f"i{8 * ctypes.sizeof(kinds[name])}"
        lines.append(field_addresses(structure, base, name))
        lines.append(f"%{base}.{name} = load {kind}, ptr %{base}.{name}.at")
    return "\n  ".join(lines)


def field_addresses(structure: type[ctypes.Structure], base: str, *names: str) -> str:
    """IR that defines `%base.name.at` alone."""
    return "\n  ".join(
        f"%{base}.{name}.at = getelementptr i8, ptr %{base}, i64 {getattr(structure, name).offset}"
        for name in names
    )


def store_on_change(value: str, pointer: str) -> str:
    """IR for a word that workers read. Storing it again would take it out of their caches."""
    label = pointer.removeprefix("%")
    return f"""{pointer}.old = load i64, ptr {pointer}
  {pointer}.same = icmp eq i64 {pointer}.old, {value}
  br i1 {pointer}.same, label %{label}.current, label %{label}.stale
{label}.stale:
  store i64 {value}, ptr {pointer}
  br label %{label}.current
{label}.current:"""
