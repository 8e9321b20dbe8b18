"""A script that parses a StableHLO program from stdin and writes it out as portable bytecode.

MLIR's parser overflows its stack on deep nesting and can abort on damaged bytecode, so files of
unknown origin meet it in a process of their own. It imports jaxlib alone, to start quickly.
"""

import concurrent.futures
import sys
import threading
from typing import Any

if __name__ != "__main__":
    import jax  # noqa: F401 (it quiets jaxlib's logging, but only if it is imported first)

from jaxlib import _jax
from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo

# Older than what any supported JAX writes by default, so that each reads the others' programs.
TARGET_VERSION = "1.15.0"
BYTECODE_MAGIC = b"ML\xefR"
MAX_DEPTH = 100
MAX_OPS = 2_000_000
REFUSED = 3  # The exit status that comes with a reason on stdout.
CALLEE_ATTRIBUTES = {"func.call": "callee", "stablehlo.composite": "decomposition"}


def serialize(module: Any) -> bytes:
    """Returns portable bytecode. This rewrites `module`, which is of no use afterwards."""
    return _jax.mlir.serialize_portable_artifact(module, TARGET_VERSION, True)


def functions(module: Any) -> dict[str, Any]:
    """Returns the module's functions that have a body, by name."""
    ops = (op.operation for op in module.body.operations)
    return {
        op.attributes["sym_name"].value: op
        for op in ops
        if op.name == "func.func" and len(op.regions[0].blocks)
    }


def _context() -> Any:
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context = ir.Context()
    context.append_dialect_registry(registry)
    context.load_all_available_dialects()
    context.enable_multithreading(False)
    mhlo.register_mhlo_dialect(context)
    for dialect in (sdy, chlo, stablehlo):
        dialect.register_dialect(context)
    return context


def _check_limits(by_name: dict[str, Any]) -> None:
    known: dict[str, tuple[int, int]] = {}
    too_deep = ValueError(f"its calls, loops and branches nest more than {MAX_DEPTH} deep")

    def measure(op: Any, depth: int) -> tuple[int, int]:
        """Returns the count of operations with calls expanded, and the depth of nesting."""
        if depth > MAX_DEPTH:
            raise too_deep
        if op.name in CALLEE_ATTRIBUTES:
            name = op.attributes[CALLEE_ATTRIBUTES[op.name]].value
            if name in by_name and name not in known:
                known[name] = measure(by_name[name], depth)
            return known.get(name, (1, 0))
        count, height = 1, 0
        for region in op.regions:
            for block in region.blocks:
                for child in block.operations:
                    child_count, child_height = measure(child.operation, depth + 1)
                    count, height = count + child_count, max(height, child_height + 1)
        return count, height

    for name, function in by_name.items():
        count, height = known.get(name) or measure(function, 0)
        known[name] = count, height
        if height > MAX_DEPTH:
            raise too_deep
        if count > MAX_OPS:
            raise ValueError(f"it has more than {MAX_OPS:,} operations, with calls expanded")


def _name_entry_main(module: Any) -> None:
    by_name = functions(module)
    if "main" in by_name:
        return
    public = [
        f
        for f in by_name.values()
        if "sym_visibility" not in f.attributes or f.attributes["sym_visibility"].value == "public"
    ]
    if len(public) != 1:
        raise ValueError("it has no function @main")
    ir.SymbolTable.set_symbol_name(public[0], "main")


def _normalize(data: bytes) -> bytes:
    with _context():
        if data.startswith(BYTECODE_MAGIC):
            try:
                module: Any = _jax.mlir.deserialize_portable_artifact(data)
            except _jax.JaxRuntimeError:
                raise ValueError(
                    "its bytecode is damaged, or needs a newer JAX than this one"
                ) from None
        else:
            module = ir.Module.parse(data.decode("utf-8-sig"))
        _check_limits(functions(module))
        _name_entry_main(module)
        module.operation.verify()
        module.operation.get_asm(enable_debug_info=True, large_elements_limit=8)
        return serialize(module)


def main() -> int:
    threading.stack_size(2 << 20)  # What fits in this small stack also fits in the caller's.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        try:
            sys.stdout.buffer.write(pool.submit(_normalize, sys.stdin.buffer.read()).result())
        except Exception as error:
            sys.stdout.buffer.write(str(error).encode(errors="replace"))
            return REFUSED
    return 0


if __name__ == "__main__":
    sys.exit(main())
