"""Text cells in declared notations, with the results that every engine must give."""

import datetime

from tests.aggregates.columns import make_source_column

DAY = datetime.date(2022, 6, 10)
BIRTH_DATES = (datetime.date(1948, 2, 14), datetime.date(2000, 2, 29), datetime.date(2005, 1, 1))
BIRTH_RANGE = (datetime.date(1925, 1, 1), datetime.date(2010, 12, 31))
WIDE_RANGE = (datetime.date(1900, 1, 1), datetime.date(2030, 1, 1))


def make_column(kind="number", **options):
    return make_source_column("v", kind, **options)


def make_date_column(*formats, **options):
    return make_column("date", formats=formats, values=(DAY, *BIRTH_DATES), **options)


VALID_CASES = [
    (
        make_column(thousands=",", prefix="$", missing=("9,999",)),
        ["$1,234,567.5", "-$20", "$ −1,000", " 12,34,567 ", "39500", "1e3", "$9,999", "9999", "NA", None],
        [1234567.5, -20, -1000, 1234567, 39500, 1000, None, None, None, None],
    ),
    (make_column(decimal=",", thousands=".", suffix="€"), ["1.234,5 €", "1,500", ",5€"], [1234.5, 1.5, 0.5]),
    (make_column(thousands=" ", suffix="%"), ["1\u202f234", "1 234.5\xa0%"], [1234, 1234.5]),
    (make_column(recode=(("<0.5", 0.25),)), ["<0.5", ".", "5.397605346934028e-79"], [0.25, None, 0]),
    (make_column(missing=(0,)), ["5.397605e-79", "1"], [None, 1]),
    (make_date_column("excel1904"), ["43260", "43260.99"], [DAY] * 2),
    (make_date_column("excel", "%d/%m/%Y"), ["44722", "44722.99", "10/06/2022", "2022-06-10"], [DAY] * 4),
    (make_date_column("%d/%m/%Y"), ["10/06/2022 23:30", "10/06/2022", "."], [DAY, DAY, None]),
    (
        make_date_column("%d-%m-%Y %H:%M %z"),
        ["10-06-2022 02:15 +0800", "10-06-2022 22:40 -05:00", "10-06-2022 00:00 Z", "10-06-2022"],
        [DAY] * 4,
    ),
    (make_date_column("%d/%m/%y", dates=BIRTH_RANGE), ["14/02/48", "29/02/00", "1/1/05"], list(BIRTH_DATES)),
    (make_column("text", values=("N", "Y"), nullable=False), ["n", " Y"], ["N", "Y"]),
    (make_column(values=(0, 1), nullable=False), ["1.0", "0"], [1, 0]),
]

INVALID_CASES = [
    *(
        (make_column(thousands=",", prefix="$"), cell, "not a number")
        for cell in ["1,5", "0,123", "$", "€5", "-$-5"]
    ),
    (make_date_column("excel"), "60", "not a date"),
    (make_date_column("excel"), "1e300", "not a date"),
    (make_date_column("%d/%m/%Y", "%m/%d/%Y"), "10/06/2022", "is ambiguous"),
    (make_date_column("%d/%m/%y", dates=WIDE_RANGE), "10/06/22", "two-digit year"),
    (make_date_column("%d/%m/%y", dates=BIRTH_RANGE), "10/06/22", "two-digit year"),
    (make_column("date", formats=("%d/%m/%y",)), "10/06/22", "two-digit year"),
    *(
        (make_column("text", values=("N", "Y"), nullable=False), cell, "nullable")
        for cell in ["x", "NA", None]
    ),
    (make_column(values=(0, 1), nullable=False), "2", "nullable"),
    (make_column(nullable=False), "5%", "suffix"),
]
