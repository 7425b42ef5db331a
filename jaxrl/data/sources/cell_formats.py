"""The text that a spreadsheet shows for a number or a date, by the cell's number format (ECMA-376, 18.8.31)."""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction

TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|e[+-]|y+|m+|d+|h+|s+(?:\.0+)?|.', re.IGNORECASE)
DIGITS = ("0", "#", "?")
# These two follow the computer's region, which the file does not record.
REGIONAL = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)
DAY_ZERO = datetime(1899, 12, 30)


class UnknownFormat(ValueError):
    pass


def general(number: float) -> str:
    """A number with no format. Spreadsheets keep 15 digits, so 0.1 + 0.2 is 0.3."""
    if isinstance(number, int):
        return str(number)
    return format(Decimal(f"{number:.15g}"), "f") if 1e-9 <= abs(number) < 1e16 else f"{number + 0:.15G}"


def number_text(number: float, code: str) -> str:
    """For example, 0.256 is `25.6%` under `0.0%`, and 7 is `007` under `000`."""
    sections: list[list[str]] = [[]]
    for token in TOKEN.findall(code):
        sections.append([]) if token == ";" else sections[-1].append(token)
    if any(token.startswith(("[<", "[>", "[=", "[DBNum")) for section in sections for token in section):
        raise UnknownFormat
    index = 1 if number < 0 and len(sections) > 1 else 2 if number == 0 and len(sections) > 2 else 0
    tokens, value = sections[index], Decimal(general(abs(number)))
    places = [place for place, token in enumerate(tokens) if token in DIGITS or token.lower() in ("general", "@")]
    if not places:
        return "".join(map(_literal, tokens)).strip()
    start, end = places[0] - (tokens[places[0] - 1 : places[0]] == ["."]), places[-1] + 1
    while tokens[end : end + 1] == [","]:  # each comma after the digits divides by a thousand
        value, tokens = value / 1000, tokens[:end] + tokens[end + 1 :]
    digits = _digits(value * 100 ** tokens.count("%"), tokens[start:end])
    sign = "-" if number < 0 and not index and re.search("[1-9]", digits) else ""
    return (sign + "".join(map(_literal, tokens[:start])) + digits + "".join(map(_literal, tokens[end:]))).strip()


def _digits(value: Decimal, tokens: list[str]) -> str:
    pattern = "".join(tokens)
    if pattern.lower() in ("general", "@"):
        return general(float(value)) if value % 1 else format(value, "f")
    if match := re.fullmatch(r"([#0]\\? )?[?#0]+/([?#]+|\d+)", pattern):
        return _fraction(Fraction(value), bool(match[1]), match[2])
    if match := re.fullmatch(r"0(?:\.(0+))?([Ee])\+(0+)", pattern):
        decimals = len(match[1] or "")
        mantissa, _, exponent = f"{float(Context(decimals + 1, ROUND_HALF_UP).plus(value)):.{decimals}e}".partition("e")
        return f"{mantissa}{match[2]}{int(exponent):+0{len(match[3]) + 1}}"
    point = tokens.index(".") if "." in tokens else len(tokens)
    before, after = tokens[:point], "".join(tokens[point + 1 :])
    if after.strip("0#?") or any(token.lower() in ("e+", "e-", "/") for token in before):
        raise UnknownFormat
    whole, _, part = format(ROUNDING.quantize(value, Decimal(10) ** -len(after)), "f").partition(".")
    whole, part = whole.lstrip("0").zfill(before.count("0")), part.rstrip("0").ljust(after.count("0"), "0")
    if "," in before:
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    elif any(token not in DIGITS for token in before):  # as in a phone number, 000-0000
        left, filled = list(whole), []
        for token in reversed(before):
            filled.append(_literal(token) if token not in DIGITS else left.pop() if left else "")
        whole = "".join(left + filled[::-1])
    return f"{whole}.{part}" if part else whole


def _fraction(value: Fraction, has_whole: bool, denominator: str) -> str:
    if denominator.isdigit():
        over, under = round(value * int(denominator)), int(denominator)
    else:
        over, under = value.limit_denominator(10 ** len(denominator) - 1).as_integer_ratio()
    whole, over = divmod(over, under) if has_whole else (0, over)
    return " ".join([str(whole)] * bool(whole or not over) + [f"{over}/{under}"] * bool(over))


def date_text(value: date | time | timedelta, code: str) -> str:
    """For example, `5 Mar 2024` under `d mmm yyyy`. Months and days have their English names."""
    if isinstance(value, timedelta):
        moment = DAY_ZERO + value
    elif isinstance(value, time):
        moment = datetime.combine(DAY_ZERO, value)
    else:
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    tokens = TOKEN.findall(REGIONAL.get(code, code).partition(";")[0])
    kinds = [
        token.lower().lstrip("[")[:1] if re.fullmatch(r"(?i)\[?[ymdhs]+(\.0+)?\]?", token) else "" for token in tokens
    ]
    hour = (moment.hour - 1) % 12 + 1 if "am/pm" in map(str.lower, tokens) else moment.hour
    seconds, text = int((moment - DAY_ZERO).total_seconds()), ""
    for place, (token, kind) in enumerate(zip(tokens, kinds, strict=True)):
        size = len(token.strip("[]").partition(".")[0])
        is_minute = "".join(kinds[:place]).endswith("h") or "".join(kinds[place + 1 :]).startswith("s")
        if not kind:
            text += ("AM", "PM")[moment.hour >= 12] if token.lower() == "am/pm" else _literal(token)
        elif token.startswith("["):  # elapsed time
            text += str(seconds // {"h": 3600, "m": 60}.get(kind, 1)).zfill(size)
        elif kind == "y":
            text += str(moment.year)[-2 if size < 3 else 0 :]
        elif kind in "md" and size > 2:
            text += moment.strftime({"m": "%B", "d": "%A"}[kind])[: {3: 3, 5: 1}.get(size)]
        else:
            numbers = {"m": moment.minute if is_minute else moment.month, "d": moment.day, "h": hour}
            text += str(numbers.get(kind, moment.second)).zfill(size) + f".{moment.microsecond:06}"[: len(token) - size]
    return text.strip()


def _literal(token: str) -> str:
    if token.startswith("[$"):  # a currency and its region, such as [$€-407]
        return token[2:-1].partition("-")[0]
    if len(token) > 1 and token[0] in '"\\_*[':
        return {'"': token[1:-1], "\\": token[1:]}.get(token[0], "")  # the rest are padding and colours
    return token
