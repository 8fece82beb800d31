"""The width of an element, by the many spellings of its type."""

import re

_NAMES_BY_WIDTH = {
    0.25: "quint2x4 int2 uint2",
    0.5: "quint4x2 int4 uint4",
    # A packed type such as float4_e2m1fn_x2 counts its elements in pairs, as its tensor's shape does.
    1: "bool byte char signedchar unsignedchar int8 uint8 qint8 quint8 bits8 fp8 float8 float4e2m1fnx2",
    2: "half float16 fp16 f16 bfloat16 bf16 short shortint shortunsignedint unsignedshort int16 uint16 bits16",
    4: "float float32 fp32 f32 tf32 int int32 uint32 unsignedint qint32 complexhalf complex32",
    8: "double float64 fp64 f64 long longint longlong longlongint unsignedlong longunsignedint unsignedlonglong "
    "int64 uint64 complexfloat complex64",
    16: "complexdouble complex128",
}
_WIDTHS = {name: float(width) for width, names in _NAMES_BY_WIDTH.items() for name in names.split()}
_QUALIFIERS = re.compile(r"\w+::|^(torch|paddle|vartype|datatype)\.|^(struct|class) |_t$")


def width_of(name: str) -> float | None:
    """Bytes per element of "float", "c10::BFloat16", "long int", "Float", "FP16" and so on, else None."""
    bare = re.sub(r"[\s_<>]", "", _QUALIFIERS.sub("", name[:80].strip().lower()))
    return 1.0 if re.fullmatch(r"(float|fp)8e\dm\d\w*", bare) else _WIDTHS.get(bare)
