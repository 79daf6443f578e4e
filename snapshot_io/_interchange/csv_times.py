"""Dates and times as people spell them, turned into ISO 8601."""

import datetime
import re
from contextlib import suppress

DAY_FIRST, MONTH_FIRST = "day first", "month first"

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:end]: n for n, name in enumerate(_MONTHS.split(), 1) for end in (3, 4, None)}
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*")
_FILLER = re.compile(r"(?<=\d)(st|nd|rd|th)\b|\b(of|at)\b")
_TIME = re.compile(
    r"(?:(?<=\d)t|[\s,]+)(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d+))?)?\s*(?:([ap])\.?m\.?)?"
    r"\s*(z|utc|gmt)?(?:([-+]\d\d):?(\d\d)?)?(?= \d{4}$|$)",
    re.ASCII,
)
_DATE = re.compile(r"\W*([a-z]+|\d+)\W*([a-z]+|(?<!\d)\d+)\W*([a-z]+|(?<!\d)\d+)[.,\s日]*", re.ASCII)
_LONGEST = 80
_CENTURY_TURN = 69  # As in POSIX, the years before this one are of the 2000s.


def iso_spellings(text: str, has_short_years: bool) -> dict[str, str]:
    """What a text means in each order of day and month that gives a date. Both agree if the order is plain."""
    if len(text) > _LONGEST:
        return {}
    text, clock = _WEEKDAY.sub("", text.lower()), ""
    if time := _TIME.search(text):
        text = text[: time.start()] + text[time.end() :]
        hour, minute, second, fraction, half, utc, zone_hours, zone_minutes = time.groups("")
        if half and not 1 <= int(hour) <= 12:
            return {}
        hours = int(hour) % 12 + 12 * (half == "p") if half else int(hour)
        clock = f"T{hours:02}:{minute}:{second or '00'}" + f".{fraction}".rstrip("0").rstrip(".")
        clock += f"{zone_hours}:{zone_minutes or '00'}" if zone_hours else "Z" * bool(utc)
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", _FILLER.sub("", text))
    if (date := _DATE.fullmatch(text)) is None:
        return {}
    first, second, third = date.groups()
    if len(first) == 4 and first.isdigit():
        orders = dict.fromkeys((DAY_FIRST, MONTH_FIRST), (first, second, third))
    else:
        if len(third) == 2 and third.isdigit() and has_short_years:
            third = ("20" if int(third) < _CENTURY_TURN else "19") + third
        day_first, month_first = (third, second, first), (third, first, second)
        orders = {
            DAY_FIRST: month_first if first.isalpha() else day_first,
            MONTH_FIRST: day_first if second.isalpha() else month_first,
        }
    spellings = {}
    for order, (year, month, day) in orders.items():
        with suppress(ValueError, OverflowError):
            if len(year) == 4:
                spellings[order] = (
                    f"{datetime.date(int(year), _MONTH_NUMBERS.get(month) or int(month), int(day))}{clock}"
                )
    return spellings
