"""Reads the final number of a text, plain or LaTeX. A part of a larger expression is never taken for the answer."""

import math
import re
import unicodedata
from fractions import Fraction

LONGEST_NUMBER, LARGEST_EXPONENT = 200, 1000  # past these, exact arithmetic could take minutes
CONTEXT = 40  # the characters on either side of a number that can tie it to an expression

TEXT = r"\\(?:text[a-z]*|mbox|mathrm|mathbf|mathit|boldsymbol|bm|operatorname)\s*"
UNITS = (
    r"(?:[kcmn]?m|[km]?g|m?[lL]|m?s|h|hrs?|min|sec|ft|in|yd|mi|lbs?|oz|[mk]ph|kWh?|[kMG]?Hz|[kKMGT][Bb]|USD|units?"
    r"|(?:kg|km|cm|min|sec)s|(?:yd|yr|wk|mo|pc|pt|qt)s?|gal|tsp|st|nd|rds?|ths?|[ap]m)"
)
STYLE = r"\\(?:underline|emph|mathsf|mathtt|(?:textcolor|color|colorbox) ?\{[^{}]*\})\s*"
# Words that make a box's answer another one than its number, where they stand before it or after it.
QUALIFIER_BEFORE = (
    r"(?i:not|never|\w+n't|than|(?:not|or) equal to|at (?:least|most)|up to|over|under|above|below|except|minus|twice"
    r"|half(?: of)?|root(?: of)?|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|lg|exp|sqrt|pi)"
)
QUALIFIER_AFTER = r"(?i:or|pi|theta|alpha|beta|squared|cubed|factorial|at (?:least|most))"
SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALE = f"(?i:{'|'.join(SCALES)})"
SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
# Applied in order, these leave one spelling for each thing.
REWRITES = (
    ("[\N{MINUS SIGN}\N{EN DASH}]", "-"),
    (r"(?<![\w)}*])\*([^\s*](?:[^*\n]{0,40}[^\s*])?)\*(?![\w*]| *[\d(])", r"\1"),  # Markdown's emphasis
    (rf"{STYLE}(?:\{{([^{{}}]*)\}})?", r"\1"),
    (r"\\(?:bf|rm|it|sf|tt|bfseries|boldmath|[lL]arge|LARGE|[hH]uge|small)(?![a-zA-Z]) ?", ""),
    ("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda found: f"^{{{found[0].translate(SUPERSCRIPTS)}}}"),
    (
        "[¼-¾⅐-⅞]",
        lambda found: r"\frac{{{}}}{{{}}}".format(*re.findall(r"\d+", unicodedata.normalize("NFKC", found[0]))),
    ),
    (r"(?<=\d)(?:\{,\}|,\\!\s?|\\[,;: ]|[~\u00a0\u2009\u202f])(?=\d{3}(?!\d))", ","),
    (r"\\\\", "\n"),
    (r"\\(?:left|right|displaystyle|[bB]igg?[lr]?)\b|\\!", ""),
    (r"\\[,;: ]|\\q?quad\b|[~\u00a0\u2009\u202f]", " "),
    (r"\\([$%])", r"\1"),
    (r"\\(?:pounds|euro|textdollar)(?![a-z])", "$"),
    (r"\^\s?(?:\\circ|\{\\circ\})|\\(?:text)?degree\b", "°"),
    (r"\\(?:times|cdot)(?![a-z])|[\N{MULTIPLICATION SIGN}·⋅]", "*"),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\frac ?(\d|\{[^{}]*\}) ?(\d|\{[^{}]*\})", lambda x: rf"\frac{{{x[1].strip('{ }')}}}{{{x[2].strip('{ }')}}}"),
    (r"\\sqrt ?(\d)|(?:√|\bsqrt)\((\d+)\)|√(\d+)", lambda found: rf"\sqrt{{{found[found.lastindex]}}}"),
    (r"\\mathrm\{([ei])\}", r"\1"),
    (rf"\^\{{(?:{TEXT})?\{{?(?:st|nd|rd|th)\}}?\}}", " unit "),
    (rf"{TEXT}\{{[^{{}}\d]*\b({QUALIFIER_BEFORE}) *\}}(?=[ $(]*-?(?:\d|\\frac))", r" \1 "),
    (rf"(?<=[\d}}]) *{TEXT}\{{ *({QUALIFIER_AFTER})\b[^{{}}\d]*\}}", r" \1 "),
    # Words and units, with any power of the unit, become one word that cannot pass for a variable.
    (rf"{TEXT}\{{(?![^{{}}]*(?:{SCALE}|negative))[^{{}}\w]*[^\W\d][^{{}}\d]*\}}(?:\^(?:\d|\{{-?\d\}}))?", " unit "),
    (rf"{TEXT}\{{([^{{}}]*)\}}", r"\1"),
    (rf"((?<=\d) *{UNITS}|/s)\^(?:[23]|\{{[23]\}})(?!\d)", " unit "),
    (r"\b[Nn]egative +(?=[$€£]?\d)", "-"),
)

MARK = re.compile(r"\\(?:boxed|fbox)\b|####(?=\s*[-$€£]*(?:\.?\d|\\frac|\\sqrt))(?!\s*\d+[.):] )")  # not a heading
DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
EXPONENT = r"\^\ ?(?:\{\ ?[-+]?\d+\ ?\}|\([-+]?\d+\)|[-+]?\d+(?!\.?\d))"
NUMBER = re.compile(
    rf"""(?P<minus>(?<![A-Za-z\d)}}%°])-[$€£]?|(?<=[=$({{])\ ?-\ |^-\ (?=\\))?  # not a dash, a bullet or a subtraction
    (?:
        (?:(?P<whole>\d+)\ ?)?\\frac\{{(?P<top>-?{DECIMAL})\}}\{{(?P<bottom>-?{DECIMAL})\}}
      | (?:(?P<plain_whole>\d+)\ (?=\d+/\d))?(?P<plain_top>{DECIMAL})\ ?/\ ?(?P<plain_bottom>-?{DECIMAL})
      | \\sqrt\{{(?P<square>\d+)\}}
      | (?P<base>{DECIMAL})(?:(?P<tens>[eE][-+]?\d+|\ ?[*x]\ ?10{EXPONENT})|(?P<power>{EXPONENT}))?
    )(?P<scales>(?:\ +{SCALE}\b)*)""",
    re.VERBOSE,
)

OPERAND = r"(?:[\d)}!%°]|(?<![A-Za-z])[A-Za-z]|\\[a-zA-Z]+)"  # a number, a group, a variable or a constant
HARMLESS = r"(?:approx|therefore|implies|[Rr]ightarrow|to|end\{(?![a-zA-Z]?matrix|array)|[()\[\]])"
# What ties a number to the expression before it, or after it.
TIED_BEFORE = re.compile(
    rf"""(?:
        [\^√±÷≤≥≠π] | [\w}}]_ | (?<!\\)\}} | \\(?!{HARMLESS})[a-zA-Z]+(?:_\w+)?  # a power, an index, a function
      | {OPERAND}\ *[+/*] | {OPERAND}\ +- | (?:[)}}!]|(?<![A-Za-z])[a-z]|\\[a-z]+)-
      | (?:^|[$(\[=])\ ?[\d.]+-  # but not the range in "pages 3-4"
      | (?<![\w</])[a-z]\ *[<>]=?
      | [(\[{{]\ *-?(?:[\d./]+|[a-z]|\\infty)\ *,(?:\ *-?[\d./]+\ *,)*  # a point, an interval or a set
    )\ *[(\[]?\ *\Z
    | (?:\d[.:]|[A-Za-z\d)]\(|[\w)]\*\*)\Z""",
    re.VERBOSE,
)
TIED_AFTER = re.compile(
    rf"""\s*\\(?!{HARMLESS})[a-zA-Z] | \ *[\^√±÷π] | _[\w{{] | [.:]\d | \.?\\overline | \)\ ?[\^!]
    | \((?![A-Za-z]{{4,}}[ )])[\w\\]  # a factor, but not the remark in "42(dollars)"
    | ,\ *-?(?:\\infty|[a-z][)\]]) | !(?:\$|\\[)\]]) | \*\*\d
    | (?!\ +-\ +a\ (?!(?:is|and|or|if|for|where|when)\b)[a-z]{{2}})  # not the dash in "42 - a bargain"
      \ *[-+/*]\ *(?:[\d(]|\\[a-z]|(?!{UNITS}\b)[a-z]\b)
    | (?!(?:{UNITS}|[A-Za-z]{{4,}}|x\ (?:as|more|(?:fast|slow|larg|bigg|small|high|low|long|great)er))\b)[A-Za-z]""",
    re.VERBOSE,
)
# All that a box may hold beside its number.
BOX_BEFORE = re.compile(r"(?:[^\W\d_]{2,}\b|[\s$€£¥:+({*])*")
BOX_AFTER = re.compile(rf"(?:(?:[^\W\d_]{{2,}}|{UNITS}|[^\W\d_a-zA-Z\u0370-\u03ff])\b|° ?[CF]|[\s$€£%°./)}}*])*")
QUALIFIED_BEFORE = re.compile(rf"\b{QUALIFIER_BEFORE}[\s$€£¥({{]*\Z")
# Two letters that are no unit are variables, and so are three such as abc and xyz.
QUALIFIED_AFTER = re.compile(
    rf"[\s)}}%]*(?:{QUALIFIER_AFTER}|(?!(?:{UNITS}|of|sq|cu|cc|ha)\b)(?:[a-z]{{2}}|[abc]{{3}}|[a-z]?[xyz]{{2}}))\b"
)


def final_number(value: object) -> Fraction | None:
    """A number itself. Of a text, the number in the last \\boxed{} or after the last ####, and without those the last.

    It is None where that is not a rational number by itself, as in `2\\sqrt{3}`, `x + 1` or `(3, 4)`.
    """
    if type(value) is int or (isinstance(value, float) and math.isfinite(value)):
        return Fraction(str(value))
    text = str(value)
    for pattern, replacement in REWRITES:
        text = re.sub(pattern, replacement, text)
    marks = list(MARK.finditer(text))
    if not marks:
        found = _alone([None, *NUMBER.finditer(text)][-1])
    elif marks[-1][0] == "####":
        found = _alone(NUMBER.search(text, marks[-1].end()))
    else:
        found = _in_box(text[marks[-1].end() :].lstrip())
    try:
        return _value(found) if found and len(found[0]) <= LONGEST_NUMBER else None
    except (ValueError, ZeroDivisionError):
        return None


def _alone(found: re.Match[str] | None) -> re.Match[str] | None:
    """The match, unless it is a part of a larger expression."""
    if not found:
        return None
    text, (start, end) = found.string, found.span()
    before, after = text[max(start - CONTEXT, 0) : start], text[end : end + CONTEXT]
    is_cut_short = "." in found[0] and after.startswith(("...", "…"))
    # The last digits of 1 000 or 1,00,000.
    is_tail = re.search(r"(?<!\d)\d{1,3} \Z", before) and re.match(r"\d{3}\b", found[0])
    is_tail = is_tail or (re.search(r"\d,\Z", before) and re.match(r"\d+,\d|0\d", found[0]))
    is_subtracted = found["minus"] and re.search(r"[\d)}] +\Z", before)
    is_factor = found[0].startswith("\\") and re.search(r"(?:[\d)]|\b[a-z]) ?\Z", before)
    is_factorial = not before and after == "!"  # at the end of a sentence, it is an exclamation
    is_tied = TIED_BEFORE.search(before) or TIED_AFTER.match(after) or _is_argument(text, start)
    return None if is_cut_short or is_tail or is_subtracted or is_factor or is_factorial or is_tied else found


def _is_argument(text: str, place: int) -> bool:
    """Whether a place lies within the braces of a command, a power or an index."""
    opened = []
    for brace in re.finditer("[{}]", text[:place]):
        if brace[0] == "{":
            opened.append(bool(re.fullmatch(r"[A-Za-z_^\]}]", text[brace.start() - 1 : brace.start()])))
        elif opened:
            opened.pop()
    return any(opened)


def _in_box(text: str) -> re.Match[str] | None:
    """The number in the braces that start `text`, if they hold no more than it, its unit, and what it is equal to."""
    if not text.startswith("{"):
        return _alone(NUMBER.match(text))
    depth = 0
    for brace in re.finditer("[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            break
    *sides, last = re.split(r"(?<![<>!])=|≈|\\approx", text[1 : brace.start()])
    found = _alone(NUMBER.search(last := re.sub(r"^- +", "-", last.strip())))
    # `x = 1, y = 2` and `x = 1 or x = 2` have two answers.
    if depth or not found or any(re.search(r"[,;\n](?!\d{3})|\b(?:unit|or|and)\b", side) for side in sides[1:]):
        return None
    before, after = last[: found.start()], last[found.end() :]
    is_qualified = QUALIFIED_BEFORE.search(before[-CONTEXT:]) or QUALIFIED_AFTER.match(after)
    return found if BOX_BEFORE.fullmatch(before) and BOX_AFTER.fullmatch(after) and not is_qualified else None


def _value(found: re.Match[str]) -> Fraction:
    def part(*names: str) -> Fraction:
        return Fraction(next(filter(None, map(found.group, names)), "0").replace(",", ""))

    if found["square"]:
        value = Fraction(math.isqrt(int(found["square"])))
        if value**2 != part("square"):
            raise ValueError("the root is irrational")
    elif found["base"]:
        exponent = int(re.findall(r"-?\d+", found["tens"] or found["power"] or "1")[-1])
        if abs(exponent) > LARGEST_EXPONENT:
            raise ValueError("the power is too large")
        value = part("base") * Fraction(10) ** exponent if found["tens"] else part("base") ** exponent
    else:
        value = part("top", "plain_top") / part("bottom", "plain_bottom")
        if (found["whole"] or found["plain_whole"]) and not 0 < value < 1:
            raise ValueError("it is a product, and not a mixed number")
        value += part("whole", "plain_whole")
    value *= math.prod(SCALES[word] for word in found["scales"].lower().split())
    return -value if found["minus"] else value
