"""nvdisasm's listing as instructions with typed operands. Nothing here knows what they do."""

import functools
import re
from dataclasses import dataclass

from tests.support.sass.errors import NotModelled

INSTRUCTION_BYTES = 16


@dataclass(frozen=True)
class Register:
    index: int | None  # None reads as zero and discards what is written
    is_uniform: bool = False  # a warp has one of these, and not one for each thread


@dataclass(frozen=True)
class Predicate:
    index: int | None  # None reads as true and discards what is written
    is_uniform: bool = False
    is_negated: bool = False


@dataclass(frozen=True)
class Immediate:
    value: int | float  # the listing gives integers in hexadecimal, and floats in decimal


@dataclass(frozen=True)
class Constant:
    bank: int
    offset: int


@dataclass(frozen=True)
class Modified:
    """`-x`, `~x`, `|x|`, or a selection such as `x.H1`. What that means depends on the type."""

    operand: Register | Constant
    sign: str = ""
    is_absolute: bool = False
    selector: str = ""


@dataclass(frozen=True)
class Address:
    terms: tuple[tuple[Register, str], ...]  # each with its width or its factor: "64", "X4"
    offset: int


@dataclass(frozen=True)
class Instruction:
    guard: Predicate | None
    mnemonic: str
    operands: tuple  # of the classes above; special registers and barriers stay strings
    text: str


def parse(listing):
    """The instructions in `listing`, by address."""
    lines = (re.fullmatch(r"\s*/\*(\w+)\*/\s+(.*?)\s*;\s*", x) for x in listing.splitlines())
    return {int(line[1], 16): _instruction(line[2]) for line in lines}


@functools.lru_cache(2**16)
def _instruction(text):
    guard, mnemonic, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)(.*)", text).groups()
    words = rest.replace(".reuse", "").replace(", ", " ").split()  # reuse is a hint to a cache
    try:
        return Instruction(guard and _operand(guard), mnemonic, tuple(map(_operand, words)), text)
    except NotModelled as error:
        raise NotModelled(f"{error}, in `{text}`") from None


@functools.cache
def _operand(text):
    if match := re.fullmatch(r"(U?)R(\d+)|(U?)S?RZ", text):
        return Register(match[2] and int(match[2]), bool(match[1] or match[3]))
    if match := re.fullmatch(r"(!?)(U?)P([0-6T])", text):
        index = None if match[3] == "T" else int(match[3])
        return Predicate(index, is_uniform=bool(match[2]), is_negated=bool(match[1]))
    if re.fullmatch(r"-?0x[0-9a-f]+", text):
        return Immediate(int(text, 16))
    if re.fullmatch(r"[-+]?(\d+(\.\d+)?(e[-+]\d+)?|INF|QNAN)", text):
        return Immediate(float(text.replace("QNAN", "nan")))
    if match := re.fullmatch(r"c\[(0x\w+)\]\[(0x\w+|U?RZ)\]", text):
        return Constant(int(match[1], 16), 0 if "RZ" in match[2] else int(match[2], 16))
    if match := re.fullmatch(r"(?:desc\[UR\d+\])?\[(.*)\]", text):  # desc is a caching policy
        return _address(match[1])
    if match := re.fullmatch(r"gdesc\[(UR\d+)\]", text):  # the first of a product's descriptors
        return _operand(match[1])
    if re.fullmatch(r"SR_[\w.]+|(S?B|gsb)\d+|U?PR|\{[\d,]+\}", text):
        return text
    if match := re.fullmatch(r"([-~]?)(\|?)(U?R\w+|c\[.*\])(\.[\w.]+)?\2(\.[\w.]+)?", text):
        sign, bar, inner, selector = *match.groups()[:3], match[4] or match[5] or ""
        if inner != text:
            return Modified(_operand(inner), sign, bool(bar), selector[1:])
    raise NotModelled(f"the operand {text}")


def _address(text):
    terms, offset = [], 0
    for term in text.split("+"):
        if re.fullmatch(r"-?0x[0-9a-f]+", term):
            offset += int(term, 16)
        elif match := re.fullmatch(r"(U?R(?:\d+|Z))(?:\.(64|U32|X4|X8|X16))?", term):
            terms.append((_operand(match[1]), match[2] or ""))
        else:
            raise NotModelled(f"the address [{text}]")
    return Address(tuple(terms), offset)
