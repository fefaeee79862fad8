"""Two operations that the kernels need and numba lacks. They exist only in compiled code."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model

LANES = 8

State = TypeVar("State")


def _dot(typing_context: Any, left: Any, right: Any, start: Any, stop: Any) -> Any:
    """`dot(left, right, start, stop)`: the product of two contiguous float32 rows, between multiples of LANES.

    A plain loop is vectorised only under fastmath, where the order of the sum depends on the processor. This one
    keeps LANES running sums everywhere, and adds them up in a fixed order.
    """

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes, index = ir.VectorType(ir.FloatType(), LANES), ir.IntType(32)
        rows = [context.make_array(signature.args[side])(context, builder, arguments[side]).data for side in (0, 1)]
        start, stop = arguments[2:]
        sums = cgutils.alloca_once_value(builder, lanes([0.0] * LANES))
        with cgutils.for_range_slice(builder, start, stop, stop.type(LANES)) as (column, _):
            starts = (builder.bitcast(builder.gep(row, [column]), lanes.as_pointer()) for row in rows)
            product = builder.fmul(*(builder.load(pointer, align=4) for pointer in starts))
            builder.store(builder.fadd(builder.load(sums), product), sums)
        total = builder.load(sums)
        for distance in (4, 2, 1):
            across = ir.VectorType(index, LANES)([lane ^ distance for lane in range(LANES)])
            total = builder.fadd(total, builder.shuffle_vector(total, total, across))
        return builder.fpext(builder.extract_element(total, index(0)), ir.DoubleType())

    rows_fit = all(row.layout == "C" and row.ndim == 1 and row.dtype == types.float32 for row in (left, right))
    return (types.float64(left, right, types.int64, types.int64), build) if rows_fit else None


class _Reference(types.Type):
    """A pointer to a named tuple, with the same attributes."""

    def __init__(self, target: Any) -> None:
        self.target = target
        super().__init__(f"reference({target})")


@register_model(_Reference)
class _ReferenceModel(models.PrimitiveModel):
    def __init__(self, manager: Any, reference: _Reference) -> None:
        super().__init__(manager, reference, manager.lookup(reference.target).get_value_type().as_pointer())


@infer_getattr
class _ReferenceFields(AttributeTemplate):
    key = _Reference

    def generic_resolve(self, reference: _Reference, name: str) -> Any:  # type: ignore[override]
        field = dict(zip(reference.target.fields, reference.target, strict=True)).get(name)
        return _Reference(field) if isinstance(field, types.BaseNamedTuple) else field


@lower_getattr_generic(_Reference)
def _read_field(context: Any, builder: Any, reference: _Reference, pointer: Any, name: str) -> Any:
    index = reference.target.fields.index(name)
    # Nothing writes to the tuple. Told so, the compiler need not read its fields again after each write to an array.
    for argument in builder.function.args:
        if getattr(argument.type, "pointee", None) == pointer.type.pointee:
            argument.add_attribute("noalias")
    field = cgutils.gep_inbounds(builder, pointer, 0, index)
    return field if isinstance(reference.target[index], types.BaseNamedTuple) else builder.load(field)


def _by_reference(typing_context: Any, state: Any) -> Any:
    """`by_reference(state)`: a stand-in for a named tuple that is cheap to pass on.

    Numba copies every field of every array in a tuple at each call, which for the search's state takes longer than
    the work. Use it only in a `part` and on its own arguments: the caller then keeps
    the arrays alive, and the stand-in must not outlive the call.
    """

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once_value(builder, arguments[0])

    return _Reference(state)(state), build


dot = cast(Callable[[Any, Any, int, int], float], intrinsic(_dot))
by_reference: Callable[[State], State] = cast(Any, intrinsic(_by_reference))
