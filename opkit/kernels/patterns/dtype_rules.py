"""Dtype rules: named policies on an operator, so that no kernel holds promotion logic."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import DType
from opkit.core.errors import DTypeError
from opkit.core.promotion import Promotion, promote
from opkit.core.tensor import Tensor
from opkit.dispatch.schema import Schema


@dataclass(frozen=True)
class DtypeRule:
    """How an operator finds its common dtype. An argument called `dtype` overrides it."""

    accepts: tuple[DType, ...] = dtypes.REAL
    _: KW_ONLY
    promotes: bool = True  # False: the tensors must already have one dtype
    lifts_to: DType | None = None  # what bool and the integers become
    results: tuple[DType | None, ...] = ()  # of each return; None or absent is the common dtype
    operands: tuple[str, ...] | None = None  # by default the Tensors, and Scalars with no default
    fixed: Mapping[str, tuple[DType, ...]] = field(default_factory=dict)  # conditions and indices

    def operand_names(self, schema: Schema) -> tuple[str, ...]:
        """The arguments that have a say."""
        if self.operands is not None:
            return self.operands
        return tuple(
            a.name
            for a in schema.arguments
            if a.name not in self.fixed
            and (a.type.leaf.kind == "Tensor" or (a.type.kind == "Scalar" and not a.default_text))
        )

    def common(self, schema: Schema, values: Sequence[Any]) -> Promotion:
        """The common dtype of a call, and the reason. Tensors come as descriptors."""
        named = {a.name: value for a, value in zip(schema.arguments, values, strict=True)}
        for name, allowed in self.fixed.items():
            for item in _items(named[name]):
                _require_among(promote([item]).dtype, allowed, f"'{name}'")
        operands = [(n, item) for n in self.operand_names(schema) for item in _items(named[n])]
        if named.get("dtype") is not None:
            found = Promotion(named["dtype"], f"the call asks for {named['dtype']}")
            subject = "'dtype'"
        else:
            found = self._of_operands(operands)
            subject = " and ".join(dict.fromkeys(f"'{name}'" for name, _ in operands))
        _require_among(found.dtype, self.accepts, subject)
        return found

    def result(self, place: int, common: DType) -> DType:
        """The dtype of one return."""
        fixed = self.results[place] if place < len(self.results) else None
        return common if fixed is None else fixed

    def _of_operands(self, operands: list[tuple[str, Any]]) -> Promotion:
        if not operands:
            return Promotion(dtypes.float32, "nothing names a dtype, so the default: float32")
        if not self.promotes:
            operands = [pair for pair in operands if isinstance(pair[1], TensorDescriptor)]
            _require_same(operands)
        dtype, why = promote(value for _, value in operands)
        if self.lifts_to is None or dtype in dtypes.FLOATS or dtype == self.lifts_to:
            return Promotion(dtype, why)
        return Promotion(self.lifts_to, f"{why}; the operator lifts it to {self.lifts_to}")


def _items(value: Any) -> list[Any]:
    return [item for item in (value if isinstance(value, list) else [value]) if item is not None]


def _require_among(dtype: DType, allowed: tuple[DType, ...], subject: str) -> None:
    if dtype not in allowed:
        raise DTypeError(
            f"{subject} must be {dtypes.names(allowed)}, found {dtype}.\nConvert with .to(dtype)."
        )


def _require_same(operands: list[tuple[str, TensorDescriptor]]) -> None:
    (first_name, first), *rest = operands
    for name, other in rest:
        if other.dtype != first.dtype:
            raise DTypeError(
                f"'{name}' must be {first.dtype}, as '{first_name}' is; found {other.dtype}.\n"
                "This operator does not promote. Convert one with .to(dtype)."
            )


def require_dtype(accepts: tuple[DType, ...], **tensors: Tensor) -> None:
    """What `same` checks, for a composite's arguments: they have one dtype, out of `accepts`."""
    operands = [(name, tensor.descriptor) for name, tensor in tensors.items()]
    _require_same(operands)
    _require_among(operands[0][1].dtype, accepts, f"'{operands[0][0]}'")


def same(accepts: tuple[DType, ...] = dtypes.REAL, **options: Any) -> DtypeRule:
    """All tensors have one dtype, which the result keeps."""
    return DtypeRule(accepts, promotes=False, **options)


PROMOTE = DtypeRule()
INT_TO_FLOAT = DtypeRule(lifts_to=dtypes.float32)
TO_BOOL = DtypeRule(results=(dtypes.bool_,))
