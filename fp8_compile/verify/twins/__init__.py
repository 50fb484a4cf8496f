"""Each kernel's work in plain torch: what it is checked against, and what stands in for it."""

from fp8_compile.verify.twins.base import Twin
from fp8_compile.verify.twins.casts import Casts
from fp8_compile.verify.twins.histories import Advance, Record
from fp8_compile.verify.twins.products import Product

# By the names that the output code gives them.
TWINS: dict[str, type[Twin]] = {
    "casts": Casts,
    "product": Product,
    "advance": Advance,
    "record": Record,
}
